/* clock_reader STOP_FILE: spends nearly all its time in the vDSO, and checks every answer until STOP_FILE exists. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const char *stop_file;
char ballast[48 << 20]; /* This makes the process large enough for lazy pages. */

static void require(int is_true, const char *what)
{
	if (!is_true) {
		printf("wrong: %s\n", what);
		exit(1);
	}
}

static void *read_clocks(void *unused)
{
	struct timespec last = { 0 }, now, coarse, resolution;
	time_t began = time(NULL);
	char random[2][16];
	struct timeval wall;

	while (access(stop_file, F_OK)) {
		for (int count = 0; count < 1000; count++, last = now) {
			require(!clock_gettime(CLOCK_MONOTONIC, &now), "clock_gettime");
			require(now.tv_sec * 1e9 + now.tv_nsec >= last.tv_sec * 1e9 + last.tv_nsec, "the monotonic clock");
			require(!clock_gettime(CLOCK_REALTIME_COARSE, &coarse) && coarse.tv_sec > began - 86400, "the coarse clock");
			require(!gettimeofday(&wall, NULL) && wall.tv_sec > began - 86400 && time(NULL) > began - 86400, "the wall clock");
		}
		require(!clock_getres(CLOCK_MONOTONIC, &resolution) && resolution.tv_nsec > 0, "clock_getres");
		require(getrandom(random, sizeof(random), 0) == sizeof(random) && memcmp(random[0], random[1], 16), "getrandom");
	}
	return unused;
}

int main(int count, char **words)
{
	pthread_t other;

	stop_file = words[count - 1];
	memset(ballast, 7, sizeof(ballast));
	require(!pthread_create(&other, NULL, read_clocks, NULL), "pthread_create");
	printf("reading\n");
	fflush(stdout);
	read_clocks(NULL);
	pthread_join(other, NULL);
	printf("%s\n", *(volatile char *)(ballast + sizeof(ballast) - 1) == 7 ? "right" : "wrong: memory");
	return 0;
}
