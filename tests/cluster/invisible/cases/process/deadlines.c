/* Timers keep their deadlines on their own clocks, their intervals and their ticks. One that is not armed stays so. */
#include "case.h"
#include <sys/time.h>
#include <sys/timerfd.h>

static const clockid_t CLOCKS[] = { CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_BOOTTIME };
enum { SECONDS = 4000, COUNT = 3 };
static const double TOLERANCE = 0.1;

static double seconds(struct timespec time)
{
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* The deadline lies between two readings of the clock, however long the reading of the timer takes. */
#define EXPECT_DEADLINE(clock, reading, left, wanted) do { \
	double before = now(clock), after = ((reading), now(clock)); \
	EXPECT(after + (left) >= (wanted) - 1e-5 && before + (left) < (wanted) + TOLERANCE, \
	       "on clock %d it is off by %f s", clock, before + (left) - (wanted)); \
} while (0)

int main(void)
{
	struct itimerspec settings[COUNT], got, span = { .it_value = { SECONDS } };
	int fds[COUNT], spent = timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK), unread = timerfd_create(CLOCK_MONOTONIC, 0);
	timer_t timers[COUNT], relative;
	struct itimerval alarm_left;
	uint64_t ticks;

	for (int index = 0; index < COUNT; index++) {
		settings[index] = (struct itimerspec){ { 7, 5 }, { (time_t)now(CLOCKS[index]) + SECONDS, 123456789 } };
		timerfd_settime(fds[index] = timerfd_create(CLOCKS[index], 0), TFD_TIMER_ABSTIME, &settings[index], NULL);
		timer_create(CLOCKS[index], NULL, &timers[index]);
		timer_settime(timers[index], TIMER_ABSTIME, &settings[index], NULL);
	}
	timerfd_settime(spent, TFD_TIMER_ABSTIME, &(struct itimerspec){ .it_value = { 1 } }, NULL);
	while (read(spent, &ticks, 8) != 8)
		;
	struct itimerspec often = { { 0, 100000000 }, { (time_t)now(CLOCK_MONOTONIC) } };

	timerfd_settime(unread, TFD_TIMER_ABSTIME, &often, NULL);
	timer_create(CLOCK_REALTIME, NULL, &relative);
	double relative_end = now(CLOCK_MONOTONIC) + SECONDS;

	timer_settime(relative, 0, &span, NULL);
	alarm(SECONDS);
	disturbed();
	for (int index = 0; index < COUNT; index++) {
		double end = seconds(settings[index].it_value);

		EXPECT_DEADLINE(CLOCKS[index], timerfd_gettime(fds[index], &got), seconds(got.it_value), end);
		EXPECT(got.it_interval.tv_sec == 7 && got.it_interval.tv_nsec == 5);
		EXPECT_DEADLINE(CLOCKS[index], timer_gettime(timers[index], &got), seconds(got.it_value), end);
		EXPECT(got.it_interval.tv_sec == 7 && got.it_interval.tv_nsec == 5);
	}
	EXPECT_DEADLINE(CLOCK_MONOTONIC, timer_gettime(relative, &got), seconds(got.it_value), relative_end);
	EXPECT_DEADLINE(CLOCK_MONOTONIC, getitimer(ITIMER_REAL, &alarm_left),
			alarm_left.it_value.tv_sec + alarm_left.it_value.tv_usec / 1e6, relative_end);
	EXPECT(read(spent, &ticks, 8) == -1 && errno == EAGAIN);
	long least = (now(CLOCK_MONOTONIC) - often.it_value.tv_sec - TOLERANCE) * 10 + 1;

	read(unread, &ticks, 8);
	EXPECT(ticks >= least && ticks <= (now(CLOCK_MONOTONIC) - often.it_value.tv_sec) * 10 + 1, "%ld ticks", ticks);
}
