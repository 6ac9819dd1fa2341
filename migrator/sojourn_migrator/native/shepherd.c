/*
 * The shepherd: the root of the tree that CRIU dumps. It is static so that it maps no file of the host's.
 *
 *     shepherd COMMAND [ARGUMENT...]
 *
 * It leads the task's session, adopts its orphans, and exits when its last descendant has, with the
 * status of COMMAND as a shell would give it. If COMMAND cannot be started, the errno goes to
 * descriptor 3 as text.
 *
 *     shepherd-wrapping WRAPPER COMMAND [ARGUMENT...]
 *
 * The wrapper is kept from its first instruction until the keeper is ready to see it execute the command.
 * The keeper then names that process in a signal, and its status counts if the wrapper leaves it behind.
 *
 *     shepherd-of PID
 *
 * It already leads a session, in which CRIU is about to give it an adopted process as a child.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { REPORT_FD = 3, OWN_FAILURE = 125, CANNOT_RUN = 126, NOT_FOUND = 127, NAMING_SIGNAL = 64, ORPHANS = 256 };

static volatile int traced;
static int wrapping, command_status, orphans;
static pid_t command = -1; /* until it is named */
static struct {
	pid_t pid;
	int status;
} failed[ORPHANS];

static _Noreturn void give_up(int status)
{
	dprintf(REPORT_FD, "%d", errno);
	_exit(status);
}

static _Noreturn void become(char **arguments)
{
	sigset_t none;

	/* Its own group, as under a shell: `kill 0` then spares the shepherd. */
	setpgid(0, 0);
	tcsetpgrp(0, getpid());
	traced = wrapping && !ptrace(PTRACE_TRACEME, 0, 0, 0);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	execvp(arguments[0], arguments);
	traced = 0;
	give_up(errno == ENOENT ? NOT_FOUND : CANNOT_RUN);
}

static pid_t start(char **arguments)
{
	static const long by_default[4];
	char word = 'w';
	pid_t first;

	/* An ignored signal stays ignored across exec. libc will not touch its own two, which posix_spawn leaves so. */
	for (int number = 1; number < NSIG; number++)
		syscall(SYS_rt_sigaction, number, by_default, NULL, NSIG / 8);
	if (setsid() < 0 || fcntl(REPORT_FD, F_SETFD, FD_CLOEXEC) || (isatty(0) && ioctl(0, TIOCSCTTY, 0)))
		give_up(OWN_FAILURE);
	if ((first = vfork()) == 0)
		become(arguments);
	if (first < 0)
		give_up(OWN_FAILURE);
	if (traced && (waitpid(first, NULL, 0) < 0 || write(REPORT_FD, &word, 1) < 0 || read(REPORT_FD, &word, 1) < 0 ||
		       ptrace(PTRACE_DETACH, first, 0, 0)))
		give_up(OWN_FAILURE);
	return first;
}

/* A quick command may have ended before the keeper could name it. */
static void learn_command(time_t patience)
{
	struct timespec timeout = { patience, 0 };
	siginfo_t word;
	sigset_t naming;

	sigemptyset(&naming);
	sigaddset(&naming, NAMING_SIGNAL);
	if (command < 0 && sigtimedwait(&naming, &word, &timeout) > 0)
		command = word.si_value.sival_int;
	for (; command >= 0 && orphans; orphans--)
		if (failed[orphans - 1].pid == command && !command_status)
			command_status = failed[orphans - 1].status;
}

int main(int argc, char **argv)
{
	int status, result = OWN_FAILURE;
	sigset_t all;
	pid_t first, pid;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	if (argc < 2 || prctl(PR_SET_CHILD_SUBREAPER, 1))
		give_up(OWN_FAILURE);
	wrapping = !strcmp(argv[0], "shepherd-wrapping");
	first = strcmp(argv[0], "shepherd-of") ? start(argv + 1) : atoi(argv[1]);

	/* Hold nothing: a stream ends when the task closes it, and a folder that it has left cannot pin it. */
	/* But CRIU gives a session its terminal back only through a descriptor of its leader's. */
	for (int fd = isatty(0); fd <= REPORT_FD; fd++)
		close(fd);
	if (chdir("/"))
		return OWN_FAILURE;

	while ((pid = wait(&status)) > 0 || errno == EINTR) {
		status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
		if (pid == first) {
			result = status;
			first = 0; /* the number may be used again */
		} else if (wrapping && pid > 0 && status && orphans < ORPHANS) {
			failed[orphans].pid = pid;
			failed[orphans++].status = status;
			learn_command(0);
		}
	}
	if (orphans && !result)
		learn_command(1);
	if (command < 0 && orphans) /* no file was executed for it, as for one of the shell's own commands */
		command_status = failed[0].status;
	return result ? result : command_status;
}
