/* Each of its children has a shape that cannot be restored. */
#include "family.h"
#include <sys/ptrace.h>

static int reports[2];

static void ready(int children)
{
	write(reports[1], "", 1), await_go(), reap(children);
}

static void undo(void)
{
	clone_idle(CLONE_SYSVSEM | SIGCHLD), ready(1);
}

static void leader_elsewhere(void)
{
	pid_t group = getpgrp();

	setpgid(0, 0), clone_idle(SIGCHLD), setpgid(0, group), ready(1);
}

/* Of two processes in a session without a leader, one ends up under this process and one under the shepherd. */
static void split_session(void)
{
	pid_t self = getpid(), leader;
	int adopted[2], freed[2];

	pipe(adopted), pipe(freed), prctl(PR_SET_CHILD_SUBREAPER, 1);
	if (!(leader = fork())) {
		if (setsid(), !fork()) {
			if (!fork()) {
				pid_t parent = getpid();

				if (!fork()) {
					while (getppid() == parent)
						usleep(1000);
					stay(getppid(), reports[1]);
				}
				await_reports(freed[0], 1), _exit(0);
			}
			stay(self, adopted[1]);
		}
		_exit(0);
	}
	waitpid(leader, NULL, 0), await_reports(adopted[0], 1), prctl(PR_SET_CHILD_SUBREAPER, 0);
	write(freed[1], "", 1), reap(1);
}

static void foreign_zombie(void)
{
	pid_t self = getpid(), leader;

	prctl(PR_SET_CHILD_SUBREAPER, 1);
	if (!(leader = fork())) {
		if (setsid(), !fork())
			while (getppid() != self)
				usleep(1000);
		_exit(0);
	}
	waitpid(leader, NULL, 0), waitid(P_ALL, 0, &(siginfo_t){ 0 }, WEXITED | WNOWAIT), ready(1);
}

static void real_time_zombie(void)
{
	pid_t child = fork();
	int status;

	if (!child)
		raise(SIGRTMIN);
	await_zombie(child), write(reports[1], "", 1), await_go();
	EXPECT(wait(&status) == child && status == SIGRTMIN);
}

static void *be_traced(void *unused)
{
	pid_t thread = gettid();

	if (!fork())
		EXPECT(!ptrace(PTRACE_SEIZE, thread, 0, 0), "%m"), write(reports[1], "", 1), await_go(), _exit(0);
	reap(1);
	return unused;
}

static void traced_thread(void)
{
	pthread_t thread;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY), pthread_create(&thread, NULL, be_traced, NULL), pthread_join(thread, NULL);
}

int main(void)
{
	void (*shapes[])(void) = { undo, leader_elsewhere, split_session, foreign_zombie, real_time_zombie, traced_thread };
	const int count = sizeof(shapes) / sizeof(*shapes);

	pipe(reports);
	for (int index = 0; index < count; index++)
		if (!fork())
			shapes[index](), _exit(0);
	await_reports(reports[0], count);
	disturbed();
	reap(count);
}
