/* A child ends without a signal to its parent, which must wait for it with __WCLONE. */
#include "case.h"

int main(void)
{
	if (!syscall(SYS_clone, 0, 0, 0, 0, 0)) {
		disturbed();
		_exit(0);
	}
	EXPECT(waitpid(-1, NULL, __WCLONE) > 0);
}
