/* A parent that is between vfork and exec nearly all the time is waited for, and not refused. */
#include "case.h"

int main(void)
{
	for (say_ready(); !may_go();) {
		int status;
		pid_t child = vfork();

		if (!child) {
			usleep(50000);
			execl("/bin/true", "true", NULL);
			_exit(1);
		}
		EXPECT(waitpid(child, &status, 0) == child && !status);
	}
}
