/* Corrects how CRIU dumps and restores some kinds of descriptor: /dev/tty, eventfds and sockets. */
#include "criu_preload.h"

/* Return a duplicate of one of the keeper's descriptors. */
int copy_keeper_fd(int fd)
{
	int keeper = syscall(SYS_pidfd_open, 1, 0), copy = syscall(SYS_pidfd_getfd, keeper, fd, 0);

	syscall(SYS_close, keeper);
	return copy;
}

/* During a dump, report /dev/tty as /dev/null, so that CRIU saves its path and flags and nothing else. */
int fstat64(int fd, struct stat64 *status)
{
	int result = syscall(SYS_fstat, fd, status);

	if (!result && is_tracing && S_ISCHR(status->st_mode) && status->st_rdev == makedev(5, 0))
		status->st_rdev = makedev(1, 3);
	return result;
}

/*
 * Create an empty eventfd in semaphore mode if the count is UINT32_MAX. CRIU's images cannot record that mode, so the
 * keeper marks it with this count, and adds the real count after the restore.
 */
int eventfd(unsigned count, int flags)
{
	enum { SEMAPHORE = 1 };

	return count == UINT32_MAX ? syscall(SYS_eventfd2, 0, flags | SEMAPHORE) : syscall(SYS_eventfd2, count, flags);
}

/*
 * Turn SO_REUSEPORT off when a restore puts a TCP socket into repair mode, which can bind without the option. CRIU
 * turns the option on for every socket that it restores, and never turns it off again for a TCP connection. The keeper
 * turns the option on where the task had it.
 */
int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	static const int off;

	if (level == IPPROTO_TCP && name == TCP_REPAIR && getenv("SOJOURN_RESTORES") && *(const int *)value == TCP_REPAIR_ON)
		syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEPORT, &off, sizeof(off));
	return syscall(SYS_setsockopt, fd, level, name, value, size);
}

/*
 * Return the keeper's copy of a Unix connection, if it has made one. CRIU would restore the connection as a new pair,
 * without the names and credentials of its ends. The keeper encodes its two descriptor numbers in the socket's type in
 * CRIU's image: 13 bits each, above the 4 bits of the real type, and with the top bit set.
 */
int socketpair(int family, int type, int protocol, int ends[2])
{
	if (type >= 0)
		return syscall(SYS_socketpair, family, type, protocol, ends);
	for (int end = 0; end < 2; end++)
		ends[end] = copy_keeper_fd((unsigned)type >> (4 + 13 * end) & 0x1fff);
	return ends[0] < 0 || ends[1] < 0 ? -1 : 0;
}
