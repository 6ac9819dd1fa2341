/* Any thread's child moves, and so does a child of the first thread that is to be signalled when that thread ends. */
#include "case.h"
#include <sys/prctl.h>

static pid_t start_child(int death_signal)
{
	int ends[2], found;
	pid_t pid;

	pipe(ends);
	if (!(pid = fork())) {
		prctl(PR_SET_PDEATHSIG, death_signal);
		write(ends[1], "x", 1);
		while (!may_go())
			usleep(100000);
		_exit(prctl(PR_GET_PDEATHSIG, &found) || found != death_signal);
	}
	read(ends[0], &(char){ 0 }, 1);
	return pid;
}

static void expect_success(pid_t child)
{
	int status;

	EXPECT(waitpid(child, &status, 0) == child && !status, "%#x", status);
}

static void *second_thread(void *unused)
{
	pid_t child = start_child(0);

	disturbed();
	expect_success(child);
	return unused;
}

int main(void)
{
	pid_t child = start_child(SIGKILL);
	pthread_t thread;

	pthread_create(&thread, NULL, second_thread, NULL);
	pthread_join(thread, NULL);
	expect_success(child);
}
