/* A thread has every system call turned into SIGSYS, which would end the process. It makes none. */
#include "case.h"
#include <sys/prctl.h>

static volatile char selector;

static void *computer(void *argument)
{
	EXPECT(!prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &selector), "%m");
	for (selector = SYSCALL_DISPATCH_FILTER_BLOCK;;)
		;
}

int main(void)
{
	pthread_t thread;

	nice(19);
	pthread_create(&thread, NULL, computer, NULL);
	while (!selector)
		usleep(1000);
	disturbed();
}
