/* Its child uses 1.5 s of CPU time before it is disturbed, and then gets SIGXCPU at 2 s and SIGKILL at 3 s in all. */
#include "case.h"

#include <sys/resource.h>

enum { LIMITED_CLOCK = -8 }; /* the process's user and system time, by which the kernel judges */

static volatile int warnings;
static volatile double *total, *warned_at;

static void on_warning(int number)
{
	warnings += number == SIGXCPU;
	*warned_at = *total;
}

static void spend_until(double seconds)
{
	for (double last = now(LIMITED_CLOCK), next; *total < seconds; last = next) {
		for (volatile int count = 0; count < 100000; count++)
			;
		*total += (next = now(LIMITED_CLOCK)) - last;
		if (warnings == 1) {
			struct rlimit limit;

			EXPECT(!getrlimit(RLIMIT_CPU, &limit) && limit.rlim_cur == 3 && limit.rlim_max == 3);
		}
	}
}

static void run(void)
{
	struct rlimit limit = { 2, 3 };

	signal(SIGXCPU, on_warning);
	EXPECT(!setrlimit(RLIMIT_CPU, &limit));
	spend_until(1.5);
	while (!may_go())
		usleep(100000);
	EXPECT(!getrlimit(RLIMIT_CPU, &limit) && limit.rlim_cur == 2 && limit.rlim_max == 3);
	spend_until(4);
	_exit(0);
}

int main(void)
{
	int status;

	total = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	warned_at = total + 1;
	if (!fork())
		run();
	while (*total < 1.5)
		usleep(10000);
	disturbed();
	EXPECT(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "status %x\n", status);
	EXPECT(*warned_at > 1.7 && *warned_at < 2.9 && *total > 2.7, "warned at %f, killed at %f\n", *warned_at, *total);
}
