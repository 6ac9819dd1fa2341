/* vdso_handler BEGIN END STOP: reads the clock until the file STOP exists. Once BEGIN exists, it has a signal handler
 * interrupt the vDSO, and stays in that handler until END exists. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
#define ADDRESS gregs[REG_RIP]
#else
#define ADDRESS pc
#endif

static unsigned long vdso_start, vdso_end;
static volatile sig_atomic_t has_returned;
static const char *end_file;

static void handle(int number, siginfo_t *info, void *context)
{
	if (has_returned || ((ucontext_t *)context)->uc_mcontext.ADDRESS - vdso_start >= vdso_end - vdso_start)
		return;
	puts("inside");
	while (access(end_file, F_OK))
		usleep(10000);
	has_returned = 1;
}

static void read_clock(void)
{
	struct timespec now;

	for (int count = 0; count < 1000; count++)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(int count, char **words)
{
	char line[999];

	setbuf(stdout, NULL);
	end_file = words[2];
	puts("reading");
	while (access(words[1], F_OK))
		read_clock();
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, "[vdso]"))
			sscanf(line, "%lx-%lx", &vdso_start, &vdso_end);
	fclose(maps);
	sigaction(SIGALRM, &(struct sigaction){ .sa_sigaction = handle, .sa_flags = SA_SIGINFO }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } }, NULL);
	while (!has_returned)
		read_clock();
	alarm(0);
	puts("outside");
	while (access(words[3], F_OK))
		read_clock();
}
