/*
 *     seize PID[,PID...] [THREAD]
 *
 * Stops every thread of the given processes, or only THREAD, and answers the requests of tracer.c on its standard
 * input, which is a socket. The program first sends one byte on that socket to say that the threads have stopped. The
 * threads resume when it exits.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tracer.h"

/*
 * The wait for a thread to stop is short, because the other threads are already stopped meanwhile. A call gets longer,
 * because it may have to wait for a shared file system.
 */
enum { STOP_MICROSECONDS = 200000, CALL_SECONDS = 20 };

static void on_alarm(int number __attribute__((unused)))
{
}

/* Stop one thread. Return 1 on success, 0 if it was stopped already or has ended, and -1 if it does not stop. */
static int seize(pid_t thread)
{
	static const struct itimerval stop_timeout = { { 0, STOP_MICROSECONDS }, { 0, STOP_MICROSECONDS } };
	unsigned long ignored;
	int status;

	setitimer(ITIMER_REAL, &stop_timeout, NULL);
	if (!ptrace(PTRACE_GETEVENTMSG, thread, 0, &ignored))
		return 0;
	/* A seccomp filter could kill the thread for a call that the program itself never makes. */
	if (ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_SUSPEND_SECCOMP))
		return errno == ESRCH ? 0 : -1;
	for (ptrace(PTRACE_INTERRUPT, thread, 0, 0); waitpid(thread, &status, __WALL) == thread;) {
		if (!WIFSTOPPED(status) || status >> 16 == PTRACE_EVENT_STOP)
			return WIFSTOPPED(status);
		/* A signal arrived first and cancelled the interruption. Deliver it and try again. */
		ptrace(PTRACE_INTERRUPT, thread, 0, 0);
		ptrace(PTRACE_CONT, thread, 0, WSTOPSIG(status));
	}
	return -1;
}

/* Stop every thread of a process. Repeat until no new one appears, since a running thread may start another. */
static int seize_all(const char *pid)
{
	char path[64];
	int newly_stopped, outcome;
	DIR *threads;

	snprintf(path, sizeof(path), "/proc/%s/task", pid);
	if (!(threads = opendir(path)))
		return -1;
	do {
		newly_stopped = 0;
		rewinddir(threads);
		for (struct dirent *entry; (entry = readdir(threads));) {
			if ((outcome = entry->d_name[0] == '.' ? 0 : seize(atoi(entry->d_name))) < 0)
				return -1;
			newly_stopped += outcome;
		}
	} while (newly_stopped);
	return closedir(threads);
}

int main(int argc, char **argv)
{
	static const struct itimerval no_timeout;
	struct sigaction wake = { .sa_handler = on_alarm };
	sigset_t blocked;
	char first;

	/* Block signals, because dying in the middle of a call would leave the thread with the wrong registers. */
	sigfillset(&blocked);
	sigdelset(&blocked, SIGALRM);
	sigprocmask(SIG_SETMASK, &blocked, NULL);
	sigaction(SIGALRM, &wake, NULL);
	if (argc < 2 || (argc > 2 && seize(atoi(argv[2])) <= 0))
		return 1;
	for (char *pid = strtok(argv[1], ","); pid && argc == 2; pid = strtok(NULL, ","))
		if (seize_all(pid) < 0)
			return 1;
	setitimer(ITIMER_REAL, &no_timeout, NULL);
	send(0, "+", 1, MSG_NOSIGNAL);
	do {
		alarm(CALL_SECONDS); /* Limit the wait for the sender too, which may itself have been stopped. */
		if (recv(0, &first, 1, MSG_PEEK) < 0)
			shutdown(0, SHUT_RD);
		alarm(CALL_SECONDS);
	} while (answer_requests(0));
	return 0;
}
