/* NoNewPrivs and a seccomp filter are no sandbox that bars a move, and no call of Sojourn's trips the filter. */
#include "case.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#define FATAL(number) BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)

int main(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), FATAL(SYS_get_robust_list), FATAL(SYS_prctl), FATAL(SYS_arch_prctl),
		FATAL(SYS_mmap), FATAL(SYS_personality), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };
	int status;

	EXPECT(syscall(SYS_personality, 0x40000) >= 0); /* which a restore must set again by a call */
	EXPECT(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
	disturbed();
	if (!fork())
		return prctl(PR_GET_DUMPABLE) * 0;
	EXPECT(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS);
}
