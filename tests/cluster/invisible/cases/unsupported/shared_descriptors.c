/* Two siblings have one table of descriptors. */
#include "case.h"
#include <sched.h>

int main(void)
{
	int status;

	if (!fork()) {
		if (!syscall(SYS_clone, CLONE_FILES | CLONE_PARENT | SIGCHLD, 0, 0, 0, 0)) {
			disturbed();
			_exit(dup2(1, 50) < 0);
		}
		for (alarm(300); fcntl(50, F_GETFD) < 0;)
			usleep(100000);
		_exit(0);
	}
	for (int count = 0; count < 2; count++)
		EXPECT(wait(&status) > 0 && !status);
}
