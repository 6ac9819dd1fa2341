/*
 * turns compute|calls|reads SEAT SEATS NAME: repeats a short piece of work, in turns with other copies of itself.
 *
 * The wall clock is divided into turns, and each of SEATS copies has one turn in each lap. All use the same core, so a
 * change in the machine's speed hits them alike. A copy makes NAME.SEAT.ready when it has begun. Once NAME.stop exists,
 * it prints the time at which each of its laps began, and the median time of the work in that lap.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { TURN_NS = 5000000, BUSY_NS = 4000000, MOST_ROUNDS = 4096, MOST_LAPS = 1 << 16 };

static volatile uint64_t *memory;
static uint64_t words, x = 1;

static int64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time); /* A task's monotonic clock may have an offset. */
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void compute(void)
{
	static uint64_t place;

	for (int step = 0; step < 16384; step++, place = (place + 1) & (words - 1))
		memory[place] += x = x * 48271 % 2147483647;
}

static void calls(void)
{
	struct stat status;

	for (int step = 0; step < 32; step++) {
		int fd = open("/dev/null", O_WRONLY);

		if (write(fd, "", 1) != 1 || fstat(fd, &status) || close(fd) || now() < 0)
			exit(1);
	}
}

static void reads(void)
{
	for (int step = 0; step < 512; step++)
		x = (x + memory[(x >> 20) & (words - 1)]) * 6364136223846793005u + 1;
	memory[(x >> 20) & (words / 16 - 1)] = x;
}

static int by_value(const void *a, const void *b)
{
	return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* Returns the median time of the work in the turn, or 0 if the turn was missed. */
static int64_t take_turn(void (*work)(void), int64_t begins)
{
	static int64_t times[MOST_ROUNDS];
	struct timespec wake = { begins / 1000000000, begins % 1000000000 };
	cpu_set_t core;
	int rounds = 0;

	CPU_ZERO(&core);
	CPU_SET(0, &core);
	if (sched_setaffinity(0, sizeof(core), &core)) /* A move resets the affinity. */
		exit(1);
	clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &wake, NULL);
	for (int64_t began; rounds < MOST_ROUNDS && (began = now()) < begins + BUSY_NS; times[rounds++] = now() - began)
		work();
	qsort(times, rounds, sizeof(*times), by_value);
	return rounds < 5 ? 0 : times[rounds / 2];
}

int main(int argc, char **argv)
{
	static int64_t laps[MOST_LAPS][2];
	void (*work)(void) = !strcmp(argv[1], "compute") ? compute : !strcmp(argv[1], "calls") ? calls : reads;
	int64_t seat = atoi(argv[2]), lap_ns = atoi(argv[3]) * (int64_t)TURN_NS, count = 0;
	size_t size = (work == reads ? 256 : work == compute ? 64 : 2) << 20;
	char path[4096];

	words = size / 8;
	memory = aligned_alloc(2 << 20, size);
	if (work == reads)
		madvise((void *)memory, size, MADV_HUGEPAGE);
	for (uint64_t index = 0; index < words; index++)
		memory[index] = x = x * 6364136223846793005u + 1442695040888963407u;
	snprintf(path, sizeof(path), "%s.%s.ready", argv[argc - 1], argv[2]);
	close(creat(path, 0644));
	snprintf(path, sizeof(path), "%s.stop", argv[argc - 1]);
	while (count < MOST_LAPS && access(path, F_OK)) {
		laps[count][0] = ((now() - seat * TURN_NS) / lap_ns + 1) * lap_ns;
		laps[count][1] = take_turn(work, laps[count][0] + seat * TURN_NS);
		count += laps[count][1] > 0;
	}
	for (int64_t lap = 0; lap < count; lap++)
		printf("%ld %ld\n", laps[lap][0], laps[lap][1]);
}
