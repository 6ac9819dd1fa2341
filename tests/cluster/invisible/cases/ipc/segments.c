/* SysV memory keeps its content, its creator and last user, its lock, and its mark for removal. */
#include "case.h"
#include <sys/shm.h>

enum { SIZE = (3 << 20) + 5 };

int main(void)
{
	int marked = shmget(0x5e3b, SIZE, IPC_CREAT | 0600), locked = shmget(IPC_PRIVATE, 100, 0600);
	char *memory = shmat(marked, NULL, 0);
	struct shmid_ds status;
	pid_t gone;

	memory[0] = 1, memory[SIZE - 1] = 2, mprotect(memory + 4096, 4096, PROT_READ);
	EXPECT(!shmctl(marked, IPC_RMID, NULL) && !shmctl(locked, SHM_LOCK, NULL), "%m");
	if (!(gone = fork()))
		strcpy(shmat(locked, NULL, 0), "left"), _exit(0);
	waitpid(gone, NULL, 0), shmdt(shmat(marked, NULL, 0));
	disturbed();

	shmctl(locked, IPC_STAT, &status);
	EXPECT(status.shm_perm.mode == (SHM_LOCKED | 0600) && status.shm_segsz == 100 && !status.shm_nattch);
	EXPECT(status.shm_cpid == getpid() && status.shm_lpid == gone, "%d and %d", status.shm_cpid, status.shm_lpid);
	EXPECT(!strcmp(shmat(locked, NULL, 0), "left"));
	shmctl(marked, IPC_STAT, &status);
	EXPECT(status.shm_perm.mode == (SHM_DEST | 0600) && status.shm_cpid == getpid() && status.shm_lpid == getpid());
	EXPECT(memory[0] == 1 && memory[1 << 20] == 0 && memory[SIZE - 1] == 2);
	shmdt(memory);
	EXPECT(shmctl(marked, IPC_STAT, &status) < 0, "the segment has outlived its last attachment");
}
