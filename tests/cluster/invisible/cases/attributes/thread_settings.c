/* Each thread keeps the settings that it has made, and gains none of another's. */
#include "case.h"

#include <sched.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>

struct scheduling {
	uint32_t size, policy;
	uint64_t flags;
	int32_t nice;
	uint32_t priority;
	uint64_t slice, deadline, period;
};

static pthread_barrier_t set, moved;

static void describe(char *text, size_t size)
{
	struct scheduling scheduling;
	int counter = 0, death = 0, mode = 0;
	unsigned long nodes[16] = { 0 };
	char name[16];
	stack_t stack;

	syscall(SYS_sched_getattr, 0, &scheduling, sizeof(scheduling), 0);
	prctl(PR_GET_TSC, &counter);
	prctl(PR_GET_PDEATHSIG, &death);
	prctl(PR_GET_NAME, name);
	syscall(SYS_get_mempolicy, &mode, nodes, 1024, 0, 0);
	sigaltstack(NULL, &stack);
	snprintf(text, size,
		 "%s: slack %d, io %ld, policy %u flags %lu nice %d slice %lu, personality %x, mce %d, tsc %d, cpuid %ld, "
		 "speculation %d %d, death %d, securebits %d, memory %d %lx, stack %p %zu %x",
		 name, prctl(PR_GET_TIMERSLACK), syscall(SYS_ioprio_get, 1, 0), scheduling.policy, scheduling.flags,
		 scheduling.nice, scheduling.slice, personality(0xffffffff), prctl(PR_MCE_KILL_GET, 0, 0, 0, 0), counter,
		 syscall(SYS_arch_prctl, 0x1011, 0), prctl(PR_GET_SPECULATION_CTRL, 0, 0, 0, 0),
		 prctl(PR_GET_SPECULATION_CTRL, 1, 0, 0, 0), death, prctl(PR_GET_SECUREBITS), mode, nodes[0], stack.ss_sp,
		 stack.ss_size, stack.ss_flags);
}

static void *run(void *argument)
{
	long kind = (long)argument, node = 1;
	struct scheduling scheduling = { sizeof(scheduling), kind == 1 ? SCHED_BATCH : SCHED_OTHER, kind == 1, 2 + kind, 0, kind * 5000000 };
	stack_t stack = { malloc(1 << 16), kind == 1 ? 1u << 31 : 0, 1 << 16 }; /* SS_AUTODISARM */
	char before[512], after[512];

	if (kind) {
		EXPECT(!prctl(PR_SET_NAME, kind == 1 ? "one" : "two") && !prctl(PR_SET_TIMERSLACK, 1234 * kind));
		EXPECT(!syscall(SYS_ioprio_set, 1, 0, kind == 1 ? 3 << 13 : 2 << 13 | 6));
		EXPECT(!syscall(SYS_sched_setattr, 0, &scheduling, 0) && !sigaltstack(&stack, NULL));
		EXPECT(personality(kind == 1 ? ADDR_NO_RANDOMIZE : PER_LINUX32) >= 0);
		EXPECT(!prctl(PR_SET_PDEATHSIG, SIGUSR1 + kind) && !prctl(PR_SET_KEEPCAPS, kind == 1));
		EXPECT(!prctl(PR_MCE_KILL, PR_MCE_KILL_SET, kind == 1 ? PR_MCE_KILL_EARLY : PR_MCE_KILL_LATE, 0, 0));
		/* A kernel or a processor may lack these. */
		prctl(PR_SET_SPECULATION_CTRL, 0, kind == 1 ? PR_SPEC_FORCE_DISABLE : PR_SPEC_DISABLE_NOEXEC, 0, 0);
		prctl(PR_SET_SPECULATION_CTRL, 1, kind == 1 ? PR_SPEC_DISABLE : PR_SPEC_FORCE_DISABLE, 0, 0);
		syscall(SYS_set_mempolicy, 1 + kind, &node, 64);
		kind == 1 ? prctl(PR_SET_TSC, PR_TSC_SIGSEGV) : syscall(SYS_arch_prctl, 0x1012, 0);
	}
	describe(before, sizeof(before));
	pthread_barrier_wait(&set);
	pthread_barrier_wait(&moved);
	describe(after, sizeof(after));
	EXPECT(!strcmp(before, after), "%s\n%s\n", before, after);
	return NULL;
}

int main(void)
{
	pthread_t threads[3];

	pthread_barrier_init(&set, NULL, 4);
	pthread_barrier_init(&moved, NULL, 4);
	for (long kind = 0; kind < 3; kind++)
		pthread_create(&threads[kind], NULL, run, (void *)kind);
	pthread_barrier_wait(&set);
	disturbed();
	pthread_barrier_wait(&moved);
	for (int kind = 0; kind < 3; kind++)
		pthread_join(threads[kind], NULL);
}
