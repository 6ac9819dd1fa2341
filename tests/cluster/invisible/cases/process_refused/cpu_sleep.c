/* A thread sleeps until its process has used much CPU time. */
#include "case.h"

static void *sleeper(void *argument)
{
	int result = clock_nanosleep(CLOCK_PROCESS_CPUTIME_ID, 0, &(struct timespec){ 5000 }, NULL);

	EXPECT(0, "the sleep ended with %d", result);
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, sleeper, NULL);
	usleep(100000);
	disturbed();
}
