/* One-shot timers follow one another, so some expire in a freeze. Each ends the wait for it, once and never early. */
#include "case.h"

enum { MICROSECONDS = 15000, KINDS = 4 };
static volatile int signals;

static void on_signal(int number)
{
	signals++;
}

static void run(int kind)
{
	struct itimerspec once = { .it_value.tv_nsec = MICROSECONDS * 1000 };
	sigset_t none, alarms;
	timer_t timer;

	sigemptyset(&none);
	sigemptyset(&alarms);
	sigaddset(&alarms, SIGALRM);
	sigprocmask(SIG_BLOCK, &alarms, NULL);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_signal }, NULL);
	timer_create(kind == 1 ? CLOCK_MONOTONIC : kind == 2 ? CLOCK_BOOTTIME : CLOCK_REALTIME, NULL, &timer);
	for (int round = 1; !may_go(); round++) {
		clockid_t clock = kind == 3 ? CLOCK_REALTIME : CLOCK_MONOTONIC;
		double began = now(clock);

		if (kind)
			timer_settime(timer, 0, &once, NULL);
		else
			ualarm(MICROSECONDS, 0);
		sigsuspend(&none);
		EXPECT(signals == round && now(clock) - began >= MICROSECONDS / 1e6, "timer %d in round %d", kind, round);
	}
	exit(0);
}

int main(void)
{
	for (int kind = 0; kind < KINDS; kind++)
		if (!fork())
			run(kind);
	disturbed();
	alarm(20); /* a lost signal leaves a child waiting */
	for (int status; wait(&status) > 0;)
		EXPECT(!status, "a child ended with %d", status);
}
