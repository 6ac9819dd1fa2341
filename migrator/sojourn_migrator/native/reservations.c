/*
 * Keeps CRIU from spending memory on address space that a task has reserved and not used. V8 and GHC reserve a
 * terabyte, and CRIU would treat that as memory in three places. This file is a part of the CRIU preload library.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define LONG_LIST_BYTES (1 << 20)

void *__libc_malloc(size_t size);
void __libc_free(void *memory);

/* The header of each allocation that libc has refused. CRIU has one thread, and never reallocates these. */
static struct huge {
	struct huge *next;
	size_t size;
} *huge_areas;

/* The latest area that CRIU shares with its parasite, the code that it injects into a process that it dumps. */
static const char *parasite_start, *parasite_end;

/*
 * Retry a private mapping with MAP_NORESERVE after ENOMEM. A restore at first maps each private area as writable, and
 * without that flag the kernel refuses an area that is larger than the host's memory. During a dump, also remember the
 * area that CRIU shares with its parasite.
 */
void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset)
{
	void *area = (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);

	if (area == MAP_FAILED && errno == ENOMEM && (flags & MAP_TYPE) == MAP_PRIVATE)
		area = (void *)syscall(SYS_mmap, address, size, protection, flags | MAP_NORESERVE, fd, offset);
	if (area != MAP_FAILED && flags == MAP_SHARED && protection & PROT_WRITE && !getenv("SOJOURN_RESTORES")) {
		parasite_start = area;
		parasite_end = parasite_start + size;
	}
	return area;
}

int munmap(void *address, size_t size)
{
	if (address == parasite_start)
		parasite_start = parasite_end = NULL;
	return syscall(SYS_munmap, address, size);
}

/*
 * Retry a huge allocation with MAP_NORESERVE. A lazy dump allocates the list that memcpy() below describes, and the
 * kernel refuses that if it is larger than the host's memory. AddressSanitizer's reservations make it 17 GiB.
 */
void *malloc(size_t size)
{
	void *memory = __libc_malloc(size);
	struct huge *area;

	if (memory || size < LONG_LIST_BYTES || size > SIZE_MAX / 2)
		return memory;
	size += sizeof(*area);
	area = (void *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (area == MAP_FAILED)
		return NULL;
	*area = (struct huge){ huge_areas, size };
	huge_areas = area;
	return area + 1;
}

void free(void *memory)
{
	for (struct huge **link = &huge_areas, *area; (area = *link); link = &area->next)
		if (memory == area + 1) {
			*link = area->next;
			syscall(SYS_munmap, area, area->size);
			return;
		}
	__libc_free(memory);
}

/*
 * Copy only the entries in use when CRIU copies a long list to its parasite. A lazy dump makes a list with room for
 * every page of the address space, and copying all of it would take 4 GiB of the host's memory for each terabyte. The
 * entries in use come first, and none of them is empty.
 */
void *memcpy(void *target, const void *source, size_t size)
{
	if (size >= LONG_LIST_BYTES && (char *)target >= parasite_start && (char *)target + size <= parasite_end) {
		const struct iovec *list = source;
		size_t used = 0;

		while (used < size / sizeof(*list) && list[used].iov_len)
			used++;
		size = used * sizeof(*list);
	}
	return memmove(target, source, size);
}
