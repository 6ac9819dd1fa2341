/* Helps CRIU to restore a process tree: its sessions, its subreapers and the exit statuses of its zombies. */
#include "criu_preload.h"

/*
 * Start a session, and make its leader a subreaper if it is the shepherd. CRIU gives an orphan its session through a
 * helper process that then exits. The shepherd must be a subreaper by then, but CRIU makes it one only later. The
 * keeper would adopt the orphan, and the next dump would leave it out.
 *
 * Also open the session's terminal, which CRIU would do too late as well. A process gets its controlling terminal only
 * if it is forked after its session's leader has taken that terminal.
 */
pid_t setsid(void)
{
	const char *terminal = getenv("SOJOURN_TERMINAL");
	pid_t session = syscall(SYS_setsid);

	if (getppid() == criu_pid) {
		prctl(PR_SET_CHILD_SUBREAPER, 1);
		if (terminal)
			close(open(terminal, O_RDWR));
	} else {
		char link[96];

		snprintf(link, sizeof(link), IMAGES "/terminal-%d", session);
		close(open(link, O_RDWR));
	}
	return session;
}

static void exit_with(int ignored __attribute__((unused)), void *status)
{
	_exit((long)status);
}

/*
 * Apply the files that supplements/tree has left in CRIU's working folder. Each process that CRIU restores calls
 * getpgrp() once, before any of them exits. `adopter-PID` marks a process that must be a subreaper by then, and
 * `status-PID` holds the exit status of a zombie, which CRIU would cut to 7 bits.
 */
pid_t getpgrp(void)
{
	char path[32], status[4] = "";
	int saved_errno = errno, fd;

	snprintf(path, sizeof(path), "adopter-%d", getpid());
	if (!access(path, F_OK))
		prctl(PR_SET_CHILD_SUBREAPER, 1);
	snprintf(path, sizeof(path), "status-%d", getpid());
	if ((fd = open(path, O_RDONLY)) >= 0) {
		if (read(fd, status, sizeof(status) - 1) > 0)
			on_exit(exit_with, (void *)atol(status));
		close(fd);
	}
	errno = saved_errno;
	return getpgid(0);
}
