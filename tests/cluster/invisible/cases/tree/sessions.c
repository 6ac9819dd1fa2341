/* Children that were forked before their parent's setsid, in a session whose leader lives and in one that has none. */
#include "family.h"

static int reports[2];

static _Noreturn void leave_child_behind(pid_t parent)
{
	pid_t self = getpid();

	if (!fork())
		stay(self, reports[1]);
	setsid();
	while (parent && getppid() != parent)
		usleep(1000);
	write(reports[1], "", 1), await_go();
	EXPECT(getsid(0) == self && !is_subreaper());
	reap(1), _exit(0);
}

int main(void)
{
	pid_t self = getpid(), leader;

	pipe(reports), prctl(PR_SET_CHILD_SUBREAPER, 1);
	if (!fork())
		leave_child_behind(self);
	if (!(leader = fork())) {
		if (setsid(), !fork())
			leave_child_behind(self);
		_exit(0);
	}
	waitpid(leader, NULL, 0), await_reports(reports[0], 4), prctl(PR_SET_CHILD_SUBREAPER, 0);
	disturbed();
	EXPECT(!is_subreaper());
	reap(2);
}
