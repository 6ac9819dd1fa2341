/*
 * Keeps the shared memory objects that are pre-copied out of a dump, and puts them into a restore.
 * supplements/ipc/shared_memory.py has the other half.
 */
#include "criu_preload.h"

static int latest_memfd = -1;

/*
 * Return whether a dump is to skip an object, because the migrator has named it in CRIU's working folder. The name is
 * changed, as evidence for the keeper.
 */
int skips_object(int fd)
{
	char asked[64], done[64];
	struct stat status;

	if (!is_tracing || getenv("SOJOURN_RESTORES") || fstat(fd, &status))
		return 0;
	snprintf(asked, sizeof(asked), "precopied-%ju-%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
	snprintf(done, sizeof(done), "skipped-%ju-%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
	return !rename(asked, done);
}

/* Report that a skipped object has no data. CRIU then writes an empty list of pages. */
off64_t lseek64(int fd, off64_t offset, int whence)
{
	if (whence == SEEK_DATA && !offset && skips_object(fd))
		return errno = ENXIO, -1;
	return syscall(SYS_lseek, fd, offset, whence);
}

int memfd_create(const char *name, unsigned flags)
{
	return latest_memfd = syscall(SYS_memfd_create, name, flags);
}

/*
 * Put the keeper's memfd in the place of the one that CRIU is about to fill, if the keeper has one for this object.
 * CRIU has just created its own, and has given it the right size. Return -1 on failure. The link that names the
 * keeper's descriptor is removed, as evidence for the keeper.
 */
int take_shared_memory(int images, const char *inode)
{
	char link[64], number[16] = "";
	struct stat own;
	int fd, failed;

	snprintf(link, sizeof(link), "shared-%lu", strtoul(inode, NULL, 10));
	if (readlinkat(images, link, number, sizeof(number) - 1) < 0)
		return 0;
	if ((fd = copy_keeper_fd(atoi(number))) < 0)
		return -1;
	failed = fstat(latest_memfd, &own) || ftruncate(fd, own.st_size) || fchown(fd, own.st_uid, own.st_gid) ||
		 fcntl(fd, F_ADD_SEALS, fcntl(latest_memfd, F_GET_SEALS)) || dup2(fd, latest_memfd) < 0 ||
		 unlinkat(images, link, 0);
	close(fd);
	latest_memfd = -1;
	return -failed;
}
