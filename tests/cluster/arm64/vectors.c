/*
 * A program with a thread that keeps one kind of vector state, and makes no system call meanwhile.
 *
 * Each letter on the input has the thread check the state that it has kept, and take up the kind that the letter names.
 * The program then prints a dot. It also prints a dot for a newline, which changes nothing.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

static volatile int wanted = 'n', taken_up;
static int kind;

/* Run `before`, spin until another kind is wanted, and run `after`, which leaves its finding in %[found]. */
#define KEEP(before, spin, after)                                                                                \
	({                                                                                                       \
		long found;                                                                                      \
		__asm__ volatile(".arch armv9-a+sme\n" before "\n" spin "\n" after                               \
				 : [found] "=&r"(found)                                                          \
				 : [kind] "r"(kind), [wanted] "r"(&wanted), [taken_up] "r"(&taken_up)            \
				 : "x9", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v20", "cc", "memory"); \
		found;                                                                                           \
	})
#define SPIN "str %w[kind], [%[taken_up]]\n 1: ldr w9, [%[wanted]]\n cmp w9, %w[kind]\n b.eq 1b"
#define COUNT_WRONG_LANES "ptrue p0.b\n cmpne p1.b, p0/z, z20.b, #7\n cntp %[found], p0, p1.b"
#define LOW_BYTE_MINUS_7 "umov %w[found], v20.b[15]\n sub %[found], %[found], #7"

static void wait_in_handler(int number, siginfo_t *info, void *context)
{
	for (taken_up = kind; wanted == kind;)
		sched_yield();
	((ucontext_t *)context)->uc_mcontext.pc += 4;
}

static int has_lost_length(void)
{
	int usual = prctl(PR_SVE_GET_VL), is_lost;

	prctl(PR_SVE_SET_VL, 16);
	KEEP("", SPIN, "");
	is_lost = prctl(PR_SVE_GET_VL) != 16;
	prctl(PR_SVE_SET_VL, usual);
	return is_lost;
}

static long keep_and_check(void)
{
	switch (kind) {
	case 'u': /* The thread has used SVE, but has data only in the FPSIMD part. */
		return KEEP("rdvl x9, #1\n movi v20.16b, #7", SPIN, LOW_BYTE_MINUS_7);
	case 'z':
		return KEEP("mov z20.b, #7", SPIN, COUNT_WRONG_LANES);
	case 'h': /* The SVE state is in a signal frame. */
		return KEEP("mov z20.b, #7", "udf #0", COUNT_WRONG_LANES);
	case 'p':
		return KEEP("ptrue p5.b", SPIN, "cntp %[found], p5, p5.b\n decb %[found]");
	case 's':
		return !(KEEP("smstart sm", SPIN, "mrs %[found], svcr\n smstop") & 1);
	case 'a':
		return !(KEEP("smstart za", SPIN, "mrs %[found], svcr\n smstop") & 2);
	case 'l':
		return has_lost_length();
	default:
		return KEEP("movi v20.16b, #7", SPIN, LOW_BYTE_MINUS_7);
	}
}

static void *keep(void *unused)
{
	sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){ 0 });
	for (;;) {
		kind = wanted;
		getppid(); /* A system call discards the SVE state of the last kind. */
		if (keep_and_check())
			write(1, "lost", 4);
	}
}

int main(void)
{
	pthread_t thread;
	char letter = '\n';

	sigaction(SIGILL, &(struct sigaction){ .sa_sigaction = wait_in_handler, .sa_flags = SA_SIGINFO }, NULL);
	pthread_create(&thread, NULL, keep, NULL);
	do {
		if (letter != '\n')
			wanted = letter;
		while (taken_up != wanted)
			usleep(1000);
		__asm__ volatile(".arch armv9-a\n mov z21.b, #7" ::: "v21"); /* This thread enters its calls with SVE state. */
		write(1, ".", 1);
	} while (read(0, &letter, 1) == 1);
}
