/* The child of a vfork stays in its parent's memory. */
#include "case.h"

int main(void)
{
	static volatile int written;

	if (!vfork()) {
		disturbed();
		written = 1;
		_exit(0);
	}
	EXPECT(written && wait(NULL) > 0);
}
