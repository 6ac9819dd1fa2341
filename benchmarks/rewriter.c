/*
 * rewriter adjacent|scattered: fills 1 GiB with noise, and rewrites 16 MiB of it at each SIGUSR1.
 * rewriter computing SECONDS: keeps rewriting the same 16 MiB, and prints its mean step's time over its median step's.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PAGE_WORDS = 512, PAGES = 1 << 18, REWRITTEN = 4096, MOST_STEPS = 1 << 20 };

static uint64_t state = 88172645463325252;
static double steps[MOST_STEPS];

static uint64_t noise(void)
{
	state ^= state << 13;
	state ^= state >> 7;
	return state ^= state << 17;
}

static void fill(volatile uint64_t *memory, size_t page, size_t pages)
{
	for (size_t word = page * PAGE_WORDS; word < (page + pages) * PAGE_WORDS; word++)
		memory[word] = noise();
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time); /* A task's monotonic clock stands still in a freeze. */
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int by_value(const void *one, const void *other)
{
	return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static int compute(uint64_t *memory, double seconds)
{
	double began = now(), last = began;
	size_t count = 0;

	while (last - began < seconds && count < MOST_STEPS) {
		fill(memory, 0, REWRITTEN);
		steps[count] = now() - last;
		last += steps[count++];
	}
	qsort(steps, count, sizeof(*steps), by_value);
	return printf("%f\n", (last - began) / count / steps[count / 2]) < 0;
}

int main(int argc, char **argv)
{
	uint64_t *memory = aligned_alloc(4096, (size_t)PAGES * 4096);
	sigset_t signals;
	int number;

	fill(memory, 0, PAGES);
	if (argc > 2)
		return compute(memory, atof(argv[2]));
	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	dprintf(1, "set\n");
	for (int round = 1; !sigwait(&signals, &number); round++) {
		if (!strcmp(argv[1], "adjacent"))
			fill(memory, noise() % (PAGES - REWRITTEN), REWRITTEN);
		else
			for (int page = 0; page < REWRITTEN; page++)
				fill(memory, noise() % PAGES, 1);
		dprintf(1, "round %d\n", round);
	}
}
