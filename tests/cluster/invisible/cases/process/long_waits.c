/* No wait ends while nothing happens. Each then ends as it should: with EINTR for a handler, or with what it waits for. */
#include "case.h"
#include <linux/futex.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/select.h>

enum { SECONDS = 5000, KINDS = 14, COPIES = 2 };
static int word, ends[2], ended;
static sem_t semaphore;

static void on_signal(int number)
{
}

static long wait_in(int kind, struct timespec *left)
{
	struct timespec span = { SECONDS }, end = { time(NULL) + SECONDS };
	struct pollfd input = { ends[0], POLLIN };
	sigset_t none;

	sigemptyset(&none);
	switch (kind) {
	case 0: return syscall(SYS_nanosleep, &span, left);
	case 1: return nanosleep(&span, left);
	case 2: return syscall(SYS_clock_nanosleep, CLOCK_BOOTTIME, 0, &span, left);
	case 3: return syscall(SYS_nanosleep, &span, NULL);
	case 4: return nanosleep(&span, NULL);
	case 5: return poll(&input, 1, SECONDS * 1000);
	case 6: return poll(&input, 1, -1);
	case 7: return syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &span);
	case 8: return sem_timedwait(&semaphore, &end);
	case 9: return pause();
	case 10: return sigsuspend(&none);
	case 11: return ppoll(&input, 1, &span, &none);
	case 12: return select(0, NULL, NULL, NULL, &(struct timeval){ SECONDS });
	default: return syscall(SYS_clock_nanosleep, CLOCK_REALTIME, TIMER_ABSTIME, &end, NULL);
	}
}

static void *waiter(void *argument)
{
	long kind = (long)argument % KINDS, signalled = (long)argument < KINDS || kind < 5 || kind > 8;
	struct timespec left = { 0 };
	double began = now(CLOCK_MONOTONIC);
	long result = wait_in(kind, &left);
	double total = now(CLOCK_MONOTONIC) - began + left.tv_sec + left.tv_nsec / 1e9;

	EXPECT(ended, "wait %ld ended early with %ld, %m", kind, result);
	EXPECT(signalled ? result == -1 && errno == EINTR : result == (kind < 7), "wait %ld gave %ld, %m", kind, result);
	EXPECT(kind > 2 || (total >= SECONDS && total < SECONDS + 1.5), "wait %ld would have taken %f s", kind, total);
	return NULL;
}

int main(void)
{
	pthread_t threads[KINDS * COPIES];

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL);
	sem_init(&semaphore, 0, 0);
	pipe(ends);
	for (long index = 0; index < KINDS * COPIES; index++)
		pthread_create(&threads[index], NULL, waiter, (void *)index);
	sleep(2); /* a wait that began again would be too long by this much */
	disturbed();
	ended = 1;
	for (int index = 0; index < KINDS * COPIES; index++)
		if (index < KINDS || index % KINDS < 5 || index % KINDS > 8) {
			pthread_kill(threads[index], SIGUSR1);
			pthread_join(threads[index], NULL);
		}
	write(ends[1], "x", 1);
	syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1);
	sem_post(&semaphore);
	for (int kind = 5; kind <= 8; kind++)
		pthread_join(threads[KINDS + kind], NULL);
}
