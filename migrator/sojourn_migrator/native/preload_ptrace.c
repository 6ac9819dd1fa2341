/* Lets the keeper make system calls in the task through CRIU, and corrects CRIU's own use of ptrace. */
#include "criu_preload.h"

/*
 * Make the system calls that the keeper requests, while CRIU waits for the answer to a notification. CRIU begins that
 * wait with a peek that has no buffer. Only a thread's tracer can make calls in the thread, and during a dump or a
 * restore that tracer is CRIU.
 */
ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	struct pollfd sockets[] = { { .fd = fd, .events = POLLIN }, { .fd = tracer_socket, .events = POLLIN } };

	while (!buffer && getpid() == criu_pid && poll(sockets, 2, -1) > 0 && sockets[1].revents) {
		is_tracing = 1;
		if (!answer_requests(tracer_socket))
			sockets[1].fd = -1;
	}
	return syscall(SYS_recvfrom, fd, buffer, size, flags, NULL, NULL);
}

/* However a dump ends, tell the keeper before the first thread resumes, so that it can undo the dump's changes. */
static void notify_keeper_before_detach(void)
{
	is_tracing = 0;
	if (send(tracer_socket, "+", 1, MSG_NOSIGNAL) == 1)
		while (answer_requests(tracer_socket))
			;
}

/*
 * Continue a thread with all signals but SIGTSTP blocked. CRIU lets a thread that it has just seized take a pending
 * stop signal, and discards that signal. The kernel would first deliver any pending signal with a lower number, which
 * would then be lost.
 */
static long take_stop_signal(pid_t thread)
{
	uint64_t mask, others_blocked;
	siginfo_t ignored;
	long result;

	if (syscall(SYS_ptrace, PTRACE_GETSIGMASK, thread, 8, &mask))
		return -1;
	others_blocked = mask | ~(1ull << (SIGTSTP - 1));
	syscall(SYS_ptrace, PTRACE_SETSIGMASK, thread, 8, &others_blocked);
	if (!(result = syscall(SYS_ptrace, PTRACE_CONT, thread, 0, 0)))
		syscall(SYS_waitid, P_PID, thread, &ignored, WSTOPPED | WEXITED | WNOWAIT | __WALL, NULL);
	syscall(SYS_ptrace, PTRACE_SETSIGMASK, thread, 8, &mask);
	return result;
}

/*
 * Make a restored copy die with CRIU until CRIU detaches from it. In the last steps of a restore, only CRIU's tracing
 * keeps the copy stopped. If CRIU were killed then, the copy would run while its keeper told the source that it had
 * never run.
 *
 * During a dump, notify the keeper before CRIU detaches, and correct CRIU's handling of stop signals.
 */
long ptrace(int request, pid_t pid, void *address, unsigned long data)
{
	static long (*real_ptrace)(int, pid_t, void *, unsigned long);
	static pid_t seized;

	if (!real_ptrace)
		real_ptrace = dlsym(RTLD_NEXT, "ptrace");
	if ((request == PTRACE_SEIZE || request == PTRACE_SETOPTIONS) && getenv("SOJOURN_RESTORES"))
		data |= PTRACE_O_EXITKILL;
	if (request == PTRACE_DETACH && is_tracing && !getenv("SOJOURN_RESTORES"))
		notify_keeper_before_detach();
	if (request == PTRACE_CONT && pid == seized && !data && !is_tracing && !getenv("SOJOURN_RESTORES"))
		return take_stop_signal(pid);
	long result = real_ptrace(request, pid, address, data);
	siginfo_t *info = (siginfo_t *)data;

	/* CRIU cannot dump a process that its terminal has stopped. supplements/tree restores the true signal. */
	if (request == PTRACE_GETSIGINFO && !result && info->si_code >> 8 == PTRACE_EVENT_STOP) {
		seized = pid;
		if (info->si_signo == SIGTTIN || info->si_signo == SIGTTOU)
			info->si_signo = SIGSTOP;
	}
	return result;
}
