/* Process groups whose leaders are gone or a zombie, a child of another thread, and one with the same descriptors. */
#include "family.h"

static int reports[2];

static pid_t group(void)
{
	pid_t self = getpid(), leader = fork();

	if (!leader)
		pause();
	setpgid(leader, leader);
	if (!fork())
		setpgid(0, leader), stay(self, reports[1]);
	await_reports(reports[0], 1), kill(leader, SIGKILL), await_zombie(leader);
	return leader;
}

static void *fork_and_wait(void *unused)
{
	pid_t self = getpid(), child = fork();
	int status;

	if (!child)
		stay(self, reports[1]);
	EXPECT(waitpid(child, &status, 0) == child && !status);
	return unused;
}

int main(void)
{
	pthread_t thread;
	int status;

	pipe(reports);
	pid_t gone = group(), zombie = group(), sharer;

	waitpid(gone, NULL, 0);
	if (!(sharer = syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0)))
		await_go(), _exit(dup2(1, 50) != 50);
	pthread_create(&thread, NULL, fork_and_wait, NULL), await_reports(reports[0], 1);
	disturbed();
	pthread_join(thread, NULL);
	EXPECT(waitpid(sharer, &status, 0) == sharer && !status && fcntl(50, F_GETFD) == 0);
	EXPECT(waitpid(-gone, &status, 0) > 0 && !status && getpgid(zombie) == zombie);
	EXPECT(waitpid(zombie, &status, 0) == zombie && status == SIGKILL && waitpid(-zombie, &status, 0) > 0 && !status);
	reap(0);
}
