/* What every C case uses. A case checks its state with EXPECT. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define EXPECT(condition, ...) \
	((condition) ? (void)0 : (dprintf(1, "line %d: not %s. ", __LINE__, #condition), dprintf(1, "\n" __VA_ARGS__), _exit(1)))

static inline double now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static inline void say_ready(void)
{
	close(open("ready", O_CREAT, 0644));
}

static inline int may_go(void)
{
	return !access("go", F_OK);
}

/* Returns once the test has moved, checkpointed or rolled back the task. */
static inline void disturbed(void)
{
	for (say_ready(); !may_go();)
		usleep(100000);
}
