/* SIGTRAP stays ignored, or handled and blocked. Queued signals keep their order and their values. */
#include "case.h"

static volatile int traps;

static void on_trap(int number)
{
	traps += number == SIGTRAP;
}

int main(void)
{
	struct sigaction action = { .sa_handler = SIG_IGN, .sa_flags = SA_RESTART };
	pid_t child;
	siginfo_t info;
	sigset_t blocked;
	int status;

	sigaction(SIGTRAP, &action, NULL);
	if (!(child = fork())) {
		while (!may_go())
			usleep(100000);
		EXPECT(!sigaction(SIGTRAP, NULL, &action) && action.sa_handler == SIG_IGN && action.sa_flags & SA_RESTART);
		return raise(SIGTRAP);
	}
	signal(SIGTRAP, on_trap);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGTRAP);
	sigaddset(&blocked, SIGRTMIN);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	for (int value = 0; value < 100; value++)
		EXPECT(!sigqueue(getpid(), SIGRTMIN, (union sigval){ value }));
	disturbed();
	for (int value = 0; value < 100; value++)
		EXPECT(sigwaitinfo(&blocked, &info) == SIGRTMIN && info.si_int == value && info.si_pid == getpid());
	EXPECT(!sigpending(&action.sa_mask) && !sigismember(&action.sa_mask, SIGRTMIN));
	EXPECT(!raise(SIGTRAP) && !traps && !sigprocmask(SIG_UNBLOCK, &blocked, NULL) && traps == 1);
	EXPECT(wait(&status) == child && !status, "status %x\n", status);
}
