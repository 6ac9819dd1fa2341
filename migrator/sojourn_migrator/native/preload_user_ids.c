/*
 * Runs CRIU under the ids of the task's user, but with root's capabilities.
 *
 * CRIU opens a task's files itself, and a shared file system may deny access to root. CRIU also has to read the task's
 * resource limits, which without CAP_SYS_RESOURCE only a process with the same ids may do. CRIU's own mode for other
 * users, --unprivileged, drops the pod's clocks and more, so getuid() and geteuid() tell CRIU that it is still root.
 * The user cannot trace CRIU, because it has capabilities and is not dumpable.
 */
#include "criu_preload.h"

static unsigned uid, gid;
static int sysctl_fd = -1; /* The open file in /proc/sys for which CRIU is root at the moment. */

void take_user_ids(void)
{
	const char *ids = getenv("SOJOURN_IDS");

	if (!ids || sscanf(ids, "%u:%u", &uid, &gid) != 2 ||
	    (uid && (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) || setresgid(gid, gid, gid) ||
		     setresuid(uid, uid, uid) || prctl(PR_SET_DUMPABLE, 0)))) {
		perror("CRIU cannot take the user's ids");
		_exit(125);
	}
}

uid_t getuid(void)
{
	return 0;
}

uid_t geteuid(void)
{
	return 0;
}

/*
 * Open a file as root after EACCES, if the folder is in /proc, and otherwise return -1. The pod's host name and IPC
 * limits are set through /proc/sys, which checks the effective uid and ignores capabilities. CRIU therefore stays root
 * until it closes the file.
 */
int open_sysctl_as_root(int folder, const char *path, int flags)
{
	struct statfs file_system;

	if (fstatfs(folder, &file_system) || file_system.f_type != PROC_SUPER_MAGIC || syscall(SYS_setresuid, -1, 0, -1))
		return -1;
	if ((sysctl_fd = syscall(SYS_openat, folder, path, flags, 0)) < 0)
		syscall(SYS_setresuid, -1, uid, -1);
	return sysctl_fd;
}

/* Return to the user's uid when CRIU closes the file that it opened as root. */
int close(int fd)
{
	if (fd >= 0 && fd == sysctl_fd) {
		sysctl_fd = -1;
		syscall(SYS_setresuid, -1, uid, -1);
	}
	return syscall(SYS_close, fd);
}
