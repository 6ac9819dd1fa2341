/* Zombies keep their status, and their parent hears of them only once. */
#include "family.h"

int main(void)
{
	const int statuses[] = { 0, 127 << 8, 128 << 8, 255 << 8, SIGTERM };
	pid_t pids[5];

	for (int index = 0; index < 5; index++) {
		if (!(pids[index] = fork()))
			raise(statuses[index] & 0x7f), _exit(statuses[index] >> 8);
		await_zombie(pids[index]);
	}
	signal(SIGCHLD, count_sigchld);
	disturbed();
	EXPECT(!sigchlds);
	for (int status, index = 0; index < 5; index++)
		EXPECT(waitpid(pids[index], &status, 0) > 0 && status == statuses[index], "%#x", status);
	reap(0);
}
