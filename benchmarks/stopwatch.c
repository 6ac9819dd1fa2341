/*
 * stopwatch MIB NAME [KIND [COUNT]]: holds MIB of incompressible memory, keeps writing to 16 MiB of it, and times its
 * own pauses by the wall clock, since a task's monotonic clock stands still in a move. With "all" it writes to every
 * page without a rest, and with "scattered" a hole follows each 16 KiB. It makes NAME.ready when it has begun. Once
 * NAME.stop exists, it writes its longest pause in seconds to NAME.result, or -1 if its memory has changed.
 * shapes.h has the other kinds.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "shapes.h"

enum { PAGE_WORDS = 512, RUN_WORDS = 4 * PAGE_WORDS };

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_REALTIME, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static uint64_t next(uint64_t *x)
{
	*x ^= *x << 13;
	*x ^= *x >> 7;
	return *x ^= *x << 17;
}

static char *named(const char *name, const char *ending)
{
	static char path[4096];

	snprintf(path, sizeof path, "%s.%s", name, ending);
	return path;
}

int main(int argc, char **argv)
{
	if (argc < 3)
		return 2;
	size_t words = strtoul(argv[1], NULL, 10) << 17;
	const char *kind = argc > 3 ? argv[3] : "";
	int restless = !strcmp(kind, "all"), scattered = !strcmp(kind, "scattered");
	size_t hot_pages = restless ? words / PAGE_WORDS : 4096;
	volatile uint64_t *memory = memory_of(kind, (1 + scattered) * words * sizeof *memory);
#define WORD(i) memory[(i) + scattered * ((i) / RUN_WORDS * RUN_WORDS)]
	uint64_t x = 1;
	double longest = 0;

	take_shape(kind, argc > 4 ? atoi(argv[4]) : 0, named(argv[2], "files"));
	for (size_t i = 0; i < words; i++)
		WORD(i) = next(&x);
	fclose(fopen(named(argv[2], "ready"), "w"));
	double last = now();
	for (size_t page = 0, stop = 0; !stop;) {
		stop = access(named(argv[2], "stop"), F_OK) == 0;
		for (int i = 0; i < 64; i++, page = (page + 1) % hot_pages)
			WORD(page * PAGE_WORDS) += 1;
		if (!restless)
			usleep(500);
		double time = now();
		longest = time - last > longest ? time - last : longest;
		last = time;
	}
	x = 1;
	for (size_t i = 0; i < words; i++)
		if (WORD(i) != next(&x) && (i % PAGE_WORDS || i / PAGE_WORDS >= hot_pages))
			longest = -1;
	FILE *result = fopen(named(argv[2], "result"), "w");
	fprintf(result, "%f\n", longest);
	return fclose(result);
}
