/* It has unmapped the middle of a SysV segment. */
#include "case.h"
#include <sys/shm.h>

int main(void)
{
	char *memory = shmat(shmget(IPC_PRIVATE, 3 * 4096, 0600), NULL, 0);

	memory[2 * 4096] = 1, munmap(memory + 4096, 4096);
	disturbed();
	EXPECT(memory[2 * 4096] == 1);
}
