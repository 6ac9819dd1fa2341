/* Two processes have one working folder. */
#include "case.h"
#include <sched.h>

int main(void)
{
	char folder[99];

	if (!syscall(SYS_clone, CLONE_FS | SIGCHLD, 0, 0, 0, 0)) {
		disturbed();
		_exit(chdir("/usr"));
	}
	EXPECT(wait(NULL) > 0 && !strcmp(getcwd(folder, sizeof(folder)) ?: "", "/usr"));
}
