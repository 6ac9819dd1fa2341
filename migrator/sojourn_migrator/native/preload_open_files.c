/* Changes which files CRIU opens, and how. All of the changes go through openat64(). */
#include "criu_preload.h"

#define MASTER "dev/pts/master-"
#define SHARED_PAGES "pagemap-shmem-"
#define HANDED "proc/1/cwd/scratch/images/handed-"

/*
 * Copy a process's smaps to the file `smaps-PID` for the keeper, and return the descriptor that CRIU is to read.
 * Reading smaps walks the process's page tables, which is too slow to do twice.
 */
static int copy_of_smaps(int process_folder, int smaps)
{
	static char text[64 << 10];
	char path[64], target[64] = "";
	ssize_t size = -1;
	int copy;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", process_folder);
	if (readlink(path, target, sizeof(target) - 1) <= 0)
		return smaps;
	snprintf(path, sizeof(path), "smaps-%d", atoi(target + strcspn(target, "123456789")));
	if ((copy = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600)) >= 0)
		while ((size = read(smaps, text, sizeof(text))) > 0 && write(copy, text, size) == size)
			;
	close(smaps);
	return size || lseek(copy, 0, SEEK_SET) ? -1 : copy;
}

/*
 * Return a file that the keeper has opened in advance. A link among the images holds the keeper's descriptor number.
 * supplements/terminals/sessions.py and supplements/descriptors/unnamed_files.py say why.
 */
static int take_from_keeper(const char *name)
{
	char path[96], number[16] = "";

	snprintf(path, sizeof(path), IMAGES "/%s", name);
	return readlink(path, number, sizeof(number) - 1) > 0 ? copy_keeper_fd(atoi(number)) : -1;
}

int openat64(int folder, const char *path, int flags, ...)
{
	va_list arguments;
	char amended[32];
	int fd;

	if ((!strncmp(path, MASTER, strlen(MASTER)) || !strncmp(path, HANDED, strlen(HANDED))) && getenv("SOJOURN_RESTORES"))
		return take_from_keeper(strrchr(path, '/') + 1);
	if (!strncmp(path, SHARED_PAGES, strlen(SHARED_PAGES)) && getenv("SOJOURN_RESTORES") &&
	    take_shared_memory(folder, path + strlen(SHARED_PAGES)))
		return errno = EIO, -1;
	/* A dump reopens each of the task's files to read its first bytes, which must not change the access time. */
	if (is_tracing && flags == O_RDONLY && !strncmp(path, "fd/", 3) &&
	    (fd = syscall(SYS_openat, folder, path, O_NOATIME, 0)) >= 0)
		return fd;
	/* Prefer the keeper's patched copies of these images. socketpair() in preload_descriptors.c has an example. */
	if (flags == O_RDONLY && !strcmp(path, "files.img") && (fd = syscall(SYS_openat, folder, "files-amended", flags)) >= 0)
		return fd;
	if (flags == O_RDONLY && !strcmp(path, "remap-fpath.img") && (fd = syscall(SYS_openat, folder, "remaps-amended", flags)) >= 0)
		return fd;
	if (flags == O_RDONLY && !strncmp(path, "mm-", 3) && snprintf(amended, sizeof(amended), "mm-%d-amended", atoi(path + 3)) &&
	    (fd = syscall(SYS_openat, folder, amended, flags)) >= 0)
		return fd;
	va_start(arguments, flags);
	fd = syscall(SYS_openat, folder, path, flags, va_arg(arguments, int));
	va_end(arguments);
	if (fd >= 0 && is_tracing && !strcmp(path, "smaps") && !getenv("SOJOURN_RESTORES"))
		return copy_of_smaps(folder, fd);
	return fd >= 0 || errno != EACCES ? fd : open_sysctl_as_root(folder, path, flags);
}

/*
 * CRIU tries to give a new name to an open file whose name is gone, first in the file's folder and after ENOENT in each
 * folder above. Only if all fail with ENOENT does it save the file's content. But a pod's system folders are mounts of
 * their own, so the last tries would fail with EXDEV.
 */
int linkat(int old_folder, const char *old_path, int new_folder, const char *new_path, int flags)
{
	static int was_missing;
	int result = syscall(SYS_linkat, old_folder, old_path, new_folder, new_path, flags);

	if (result && errno == EXDEV && was_missing)
		errno = ENOENT;
	was_missing = result && errno == ENOENT;
	return result;
}
