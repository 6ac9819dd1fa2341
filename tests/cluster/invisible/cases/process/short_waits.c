/* Waits of many lengths follow one another, and none is cut short. */
#include "case.h"
#include <linux/futex.h>
#include <poll.h>

static const int MILLISECONDS[] = { 7, 90, 700, 1500, 3000 };
enum { LENGTHS = 5, KINDS = 3 };

static void *waiter(void *argument)
{
	int kind = (long)argument / LENGTHS, length = MILLISECONDS[(long)argument % LENGTHS], word = 0;
	struct timespec span = { length / 1000, length % 1000 * 1000000L };

	while (!may_go()) {
		double began = now(CLOCK_MONOTONIC);
		long result = kind == 0 ? nanosleep(&span, NULL) : kind == 1 ? poll(NULL, 0, length) :
			      syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &span) != -1 || errno != ETIMEDOUT;
		double taken = now(CLOCK_MONOTONIC) - began;

		EXPECT(!result && taken >= length / 1e3, "wait %d for %d ms gave %ld after %f s, %m", kind, length, result, taken);
	}
	return NULL;
}

int main(void)
{
	pthread_t threads[KINDS * LENGTHS];

	for (long index = 0; index < KINDS * LENGTHS; index++)
		pthread_create(&threads[index], NULL, waiter, (void *)index);
	disturbed();
	for (int index = 0; index < KINDS * LENGTHS; index++)
		pthread_join(threads[index], NULL);
}
