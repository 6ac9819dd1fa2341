/* A reservation that is larger than the host's memory moves with the few pages in it that are used. */
#include "case.h"

#define SIZE (15ul << 40)
#define STEP (SIZE / 64)

int main(void)
{
	char *area = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	EXPECT(area != MAP_FAILED);
	/* Half of these pages are closed again, and so is a part that is too large to be mapped as writable. */
	for (size_t at = 0; at < SIZE / 2; at += STEP) {
		EXPECT(!mprotect(area + at, 4096, PROT_READ | PROT_WRITE));
		area[at] = at / STEP + 1;
		if (at / STEP % 2)
			EXPECT(!mprotect(area + at, 4096, PROT_NONE));
	}
	disturbed();
	for (size_t at = 0; at < SIZE; at += STEP) {
		EXPECT(!mprotect(area + at, 4096, PROT_READ));
		EXPECT(area[at] == (at < SIZE / 2 ? at / STEP + 1 : 0), "at %zx", at);
	}
}
