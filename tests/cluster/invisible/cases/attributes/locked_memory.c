/* Locked areas stay locked, and areas that are mapped later are locked as `mlockall` has asked. */
#include "case.h"

static char *map(void)
{
	return mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static int is_locked(char *area)
{
	return msync(area, 4096, MS_INVALIDATE) && errno == EBUSY;
}

static int is_present(char *area)
{
	unsigned char present;

	return !mincore(area, 4096, &present) && present & 1;
}

static int areas_locked_on_fault(void)
{
	FILE *smaps = fopen("/proc/self/smaps", "r");
	char line[512];
	int count = 0;

	while (fgets(line, sizeof(line), smaps))
		count += strstr(line, " lo lf ") != NULL;
	return count;
}

int main(void)
{
	pid_t child = fork();
	char *locked = map(), *lazy = map(), *free = map(), *later;
	int status;

	EXPECT(!mlock(locked, 4096) && !mlock2(lazy, 4096, MLOCK_ONFAULT));
	EXPECT(!mlockall(child ? MCL_FUTURE : MCL_FUTURE | MCL_ONFAULT));
	while (child && access("ready", F_OK))
		usleep(10000);
	disturbed();
	EXPECT(is_locked(locked) && is_locked(lazy) && !is_locked(free));
	EXPECT(!child || areas_locked_on_fault() == 1);
	later = map();
	EXPECT(is_locked(later) && is_present(later) == (child != 0));
	EXPECT(!child || (wait(&status) == child && !status));
}
