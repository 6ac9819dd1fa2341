/* A subreaper has adopted daemons whose sessions' leaders are gone, a zombie, and alive. */
#include "family.h"

static int reports[2];

static pid_t session(int daemons, int leader_stays)
{
	pid_t adopter = getpid(), leader = fork();

	if (leader)
		return leader;
	setsid();
	if (!fork()) {
		while (daemons--)
			if (!fork())
				daemons % 2 && setpgid(0, 0), stay(adopter, reports[1]);
		_exit(0);
	}
	wait(NULL);
	if (!leader_stays)
		_exit(0);
	await_go(), reap(0), _exit(0);
}

int main(void)
{
	sigset_t child;

	pipe(reports), prctl(PR_SET_CHILD_SUBREAPER, 1);
	pid_t gone = session(2, 0), zombie = session(1, 0), living = session(2, 1);

	waitpid(gone, NULL, 0), await_zombie(zombie), await_reports(reports[0], 5);
	sigemptyset(&child), sigaddset(&child, SIGCHLD), sigprocmask(SIG_BLOCK, &child, NULL);
	/* The daemons end as soon as the test lets them, so any SIGCHLD must come from one of them. */
	disturbed();
	siginfo_t told;

	sigwaitinfo(&child, &told);
	EXPECT(told.si_pid != gone && told.si_pid != zombie);
	EXPECT(kill(gone, 0) < 0 && getsid(zombie) == zombie && getsid(living) == living && is_subreaper());
	reap(7);
}
