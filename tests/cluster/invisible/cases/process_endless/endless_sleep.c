/* The kernel cuts a very long sleep to the latest time that it has, so all such sleeps on a host have one deadline. */
#include "case.h"

static void *sleeper(void *unused)
{
	int result = nanosleep(&(struct timespec){ INT64_MAX }, NULL);

	EXPECT(may_go(), "the sleep ended with %d, %m", result);
	return unused;
}

int main(void)
{
	for (int count = 0; count < 3; count++)
		pthread_create(&(pthread_t){ 0 }, NULL, sleeper, NULL);
	disturbed();
}
