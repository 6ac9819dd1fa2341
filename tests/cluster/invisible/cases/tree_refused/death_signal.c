/* A child that has asked for a signal at its parent's end gets it when the thread that forked it ends. */
#include "case.h"
#include <sys/prctl.h>

static pid_t child;

static void *fork_and_wait(void *unused)
{
	int ends[2];

	pipe(ends);
	if (!(child = fork())) {
		prctl(PR_SET_PDEATHSIG, SIGUSR1);
		write(ends[1], "x", 1);
		for (;;)
			pause();
	}
	read(ends[0], &(char){ 0 }, 1);
	disturbed();
	return unused;
}

int main(void)
{
	pthread_t thread;
	int status;

	pthread_create(&thread, NULL, fork_and_wait, NULL);
	pthread_join(thread, NULL);
	EXPECT(waitpid(child, &status, 0) == child && status == SIGUSR1, "%#x", status);
}
