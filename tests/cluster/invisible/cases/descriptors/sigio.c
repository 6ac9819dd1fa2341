/* A pipe, a FIFO and an inotify descriptor with O_ASYNC send the chosen signal, with their own numbers, and only then. */
#include "case.h"

#include <sys/inotify.h>
#include <sys/stat.h>

static sigset_t wanted;

static int arm(int fd)
{
	fd = fcntl(fd, F_DUPFD, 50);
	EXPECT(!fcntl(fd, F_SETOWN, getpid()) && !fcntl(fd, F_SETSIG, SIGRTMIN) && !fcntl(fd, F_SETFL, O_ASYNC));
	return fd;
}

static int signalled(void)
{
	siginfo_t info;

	return sigtimedwait(&wanted, &info, &(struct timespec){ 0 }) < 0 ? -1 : info.si_fd;
}

int main(void)
{
	int ends[2], fifo, events = inotify_init(), armed[3];

	sigaddset(&wanted, SIGRTMIN);
	sigprocmask(SIG_BLOCK, &wanted, NULL);
	EXPECT(!pipe(ends) && !mkdir("/tmp/sigio", 0700) && !mkfifo("/tmp/sigio/fifo", 0600));
	fifo = open("/tmp/sigio/fifo", O_RDWR);
	EXPECT(inotify_add_watch(events, "/tmp/sigio", IN_CREATE) == 1 && !mkdir("/tmp/sigio/unread", 0700));
	armed[0] = arm(ends[0]), armed[1] = arm(fifo), armed[2] = arm(events);
	close(ends[0]), close(fifo), close(events);
	disturbed();
	EXPECT(signalled() == -1);
	EXPECT(write(ends[1], "x", 1) == 1 && signalled() == armed[0]);
	EXPECT(write(armed[1], "x", 1) == 1 && signalled() == armed[1]);
	EXPECT(!mkdir("/tmp/sigio/new", 0700) && signalled() == armed[2]);
}
