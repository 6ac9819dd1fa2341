/* Hides from a dump the memory that the page stream transfers, and that is loaded as lazy pages after the restore. */
#include "criu_preload.h"

/*
 * Return the memory areas to hide, for the process whose pagemap this descriptor reads. The keeper lists them in the
 * file `hidden-PID` in CRIU's working folder, as a sorted array in which each start is followed by its end.
 */
static const uint64_t *lazy_areas_of(int pagemap, size_t *count)
{
	static uint64_t *edges;
	static size_t size;
	static int cached_pid;
	char path[64], target[64] = "";
	struct stat status;
	int pid = 0, fd;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", pagemap);
	if (readlink(path, target, sizeof(target) - 1) > 0)
		sscanf(target + strcspn(target, "123456789"), "%d/pagemap", &pid);
	if (pid != cached_pid) {
		if (size)
			munmap(edges, size);
		cached_pid = pid;
		size = 0;
		snprintf(path, sizeof(path), "hidden-%d", pid);
		if ((fd = open(path, O_RDONLY)) >= 0) {
			if (!fstat(fd, &status) && (edges = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)) != MAP_FAILED)
				size = status.st_size;
			close(fd);
		}
	}
	*count = size / sizeof(*edges);
	return edges;
}

/*
 * Report no pages in the hidden areas when CRIU asks PAGEMAP_SCAN which pages exist. Even a lazy dump lists every page
 * and splices it into a pipe, which would be most of a large task's freeze. Likewise, report no extents in a
 * deleted file that has been pre-copied.
 */
int ioctl(int fd, unsigned long request, ...)
{
	static const unsigned PAGEMAP_SCAN = 0xc0606610, FIEMAP = _IOWR('f', 11, struct fiemap);
	enum { START = 2, END, WALK_END, ANY_OF = 10 }; /* These are indexes of the words of struct pm_scan_arg. */
	uint64_t *scan, end;
	size_t low = 0, high, count;
	va_list arguments;
	int result;

	va_start(arguments, request);
	scan = va_arg(arguments, uint64_t *);
	va_end(arguments);
	if ((unsigned)request == FIEMAP && skips_object(fd))
		return ((struct fiemap *)scan)->fm_mapped_extents = 0;
	if ((unsigned)request != PAGEMAP_SCAN || !scan[ANY_OF])
		return syscall(SYS_ioctl, fd, request, scan);
	const uint64_t *edges = lazy_areas_of(fd, &count);

	/* Find the first edge after the start, and end the scan there. An odd index means a hidden start. */
	for (high = count; low < high;)
		if (edges[(low + high) / 2] <= scan[START])
			low = (low + high) / 2 + 1;
		else
			high = (low + high) / 2;
	end = scan[END];
	if (low < count && edges[low] < end)
		scan[END] = edges[low];
	scan[WALK_END] = scan[END];
	result = low % 2 ? 0 : syscall(SYS_ioctl, fd, request, scan);
	scan[END] = end;
	return result;
}
