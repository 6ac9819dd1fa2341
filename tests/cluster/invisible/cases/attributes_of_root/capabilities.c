/* A process with fewer capabilities than the shepherd is not taken for a sandboxed one, and it keeps them. */
#include "case.h"

#include <linux/capability.h>
#include <linux/securebits.h>
#include <sys/prctl.h>

static void describe(char *text)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];

	sprintf(text, "securebits %x\n", prctl(PR_GET_SECUREBITS));
	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "Cap", 3) || !strncmp(line, "NoNew", 5))
			strcat(text, line);
}

int main(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[2] = { { 1 << CAP_KILL, 1 << CAP_KILL | 1 << CAP_CHOWN, 1 << CAP_CHOWN } };
	char before[512], after[512];

	EXPECT(!prctl(PR_CAPBSET_DROP, CAP_MKNOD) && !prctl(PR_SET_SECUREBITS, SECBIT_NOROOT | SECBIT_NOROOT_LOCKED));
	EXPECT(!syscall(SYS_capset, &header, sets) && !prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_CHOWN, 0, 0));
	EXPECT(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	describe(before);
	disturbed();
	describe(after);
	EXPECT(!strcmp(before, after), "%s%s", before, after);
}
