/* For cases that build a tree of processes. Each process that calls `stay` checks its own place in the tree. */
#include "case.h"
#include <sched.h>
#include <sys/prctl.h>

static volatile int sigchlds;

static inline void count_sigchld(int number)
{
	sigchlds += number == SIGCHLD;
}

static inline void await_go(void)
{
	while (!may_go())
		usleep(100000);
}

/* Waits until the process has this parent, says so with a byte, and exits with 0 if nothing changes from then on. */
static inline _Noreturn void stay(pid_t parent, int report)
{
	while (getppid() != parent)
		usleep(1000);
	pid_t session = getsid(0), group = getpgrp();

	write(report, "", 1);
	await_go();
	EXPECT(getppid() == parent && getsid(0) == session && getpgrp() == group);
	_exit(0);
}

static inline void await_reports(int reports, int count)
{
	while (count--)
		EXPECT(read(reports, &(char){ 0 }, 1) == 1);
}

static inline void await_zombie(pid_t pid)
{
	EXPECT(!waitid(P_PID, pid, &(siginfo_t){ 0 }, WEXITED | WNOWAIT), "%m");
}

/* Exactly so many children are left, and each exits with 0. */
static inline void reap(int count)
{
	for (int status; waitpid(-1, &status, __WALL) > 0; count--)
		EXPECT(!status, "a child's status is %#x", status);
	EXPECT(!count, "%d children are missing", count);
}

static inline int is_subreaper(void)
{
	int flag;

	prctl(PR_GET_CHILD_SUBREAPER, &flag);
	return flag;
}

static inline int idle(void *unused)
{
	await_go();
	return unused != NULL;
}

static inline pid_t clone_idle(int flags)
{
	pid_t pid = clone(idle, (char *)malloc(1 << 16) + (1 << 16), flags, NULL);

	EXPECT(pid > 0, "%m");
	return pid;
}
