/* A periodic signal is pending at the end of any freeze. Every run of its handler ends the call that it interrupts. */
#include "case.h"
#include <sys/time.h>
#include <ucontext.h>

static volatile int missed;

/* A thread that the kernel is about to restart stands before the `syscall` instruction, with the number of the call. */
static void on_signal(int number, siginfo_t *information, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	missed += registers[REG_RAX] == SYS_pause && *(uint16_t *)registers[REG_RIP] == 0x050f && registers[REG_RCX] == registers[REG_RIP] + 2;
}

int main(void)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 5000 }, { 0, 5000 } }, NULL);
	/* The instruction leaves its own end in rcx, which tells a call that has begun from one that has not. */
	for (say_ready(); !may_go();) {
		long result = SYS_pause, end = 0;

		asm volatile("syscall" : "+a"(result), "+c"(end) : : "r11", "memory");
		EXPECT(result == -EINTR);
	}
	EXPECT(!missed, "%d signals did not end the wait", missed);
}
