/* Timers on CPU time keep what is left of them, and one on a thread's clock stays on that thread's. */
#include "case.h"

#include <sys/time.h>

static pthread_barrier_t step;

static void spend(double seconds)
{
	for (double until = now(CLOCK_THREAD_CPUTIME_ID) + seconds; now(CLOCK_THREAD_CPUTIME_ID) < until;)
		for (volatile int count = 0; count < 100000; count++)
			;
}

static timer_t make(clockid_t clock, int seconds)
{
	timer_t timer;

	EXPECT(!timer_create(clock, NULL, &timer) && !timer_settime(timer, 0, &(struct itimerspec){ .it_value = { seconds } }, NULL));
	return timer;
}

static double left(timer_t timer)
{
	struct itimerspec setting;

	EXPECT(!timer_gettime(timer, &setting));
	return setting.it_value.tv_sec + setting.it_value.tv_nsec / 1e9;
}

static void *in_thread(void *unused)
{
	timer_t armed = make(CLOCK_THREAD_CPUTIME_ID, 100), idle = make(CLOCK_THREAD_CPUTIME_ID, 0);
	double before;

	pthread_barrier_wait(&step);
	pthread_barrier_wait(&step);
	before = left(armed);
	EXPECT(before > 99 && !left(idle) && !timer_settime(idle, 0, &(struct itimerspec){ .it_value = { 100 } }, NULL));
	spend(0.1);
	EXPECT(left(armed) < before - 0.09 && left(idle) < 99.91, "%f %f\n", left(armed), left(idle));
	return unused;
}

int main(void)
{
	timer_t of_process = make(CLOCK_PROCESS_CPUTIME_ID, 100);
	struct itimerval setting = { { 7 }, { 100 } };
	pthread_t thread;

	EXPECT(!setitimer(ITIMER_PROF, &setting, NULL) && !setitimer(ITIMER_VIRTUAL, &setting, NULL));
	pthread_barrier_init(&step, NULL, 2);
	pthread_create(&thread, NULL, in_thread, NULL);
	spend(0.3);
	pthread_barrier_wait(&step);
	disturbed();
	EXPECT(left(of_process) > 98 && left(of_process) < 99.71, "%f\n", left(of_process));
	for (int kind = ITIMER_VIRTUAL; kind <= ITIMER_PROF; kind++) {
		EXPECT(!getitimer(kind, &setting) && setting.it_interval.tv_sec == 7);
		EXPECT(setting.it_value.tv_sec == 99 && setting.it_value.tv_usec < 900000, "%ld\n", setting.it_value.tv_usec);
	}
	pthread_barrier_wait(&step);
	pthread_join(thread, NULL);
}
