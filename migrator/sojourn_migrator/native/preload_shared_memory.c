/*
 * Keeps the shared memory objects that are pre-copied out of a dump, and puts them into a restore.
 * supplements/ipc/shared_memory.py has the other half.
 */
#include "criu_preload.h"

static int latest_memfd = -1;

/*
 * Report that an object has no data, if the migrator has named it in CRIU's working folder. CRIU then writes an empty
 * list of pages. The name is changed, as evidence for the keeper.
 */
off64_t lseek64(int fd, off64_t offset, int whence)
{
	char asked[64], done[64];
	struct stat status;

	if (whence == SEEK_DATA && !offset && is_tracing && !getenv("SOJOURN_RESTORES") && !fstat(fd, &status)) {
		snprintf(asked, sizeof(asked), "precopied-%ju-%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
		snprintf(done, sizeof(done), "skipped-%ju", (uintmax_t)status.st_ino);
		if (!rename(asked, done)) {
			errno = ENXIO;
			return -1;
		}
	}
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
