/* POSIX message queues: closed, unlinked, shared with a child, in an epoll set, and waited on. */
#include "case.h"
#include <mqueue.h>
#include <sys/epoll.h>
#include <sys/stat.h>

static mqd_t make(const char *name, int flags)
{
	mqd_t queue = mq_open(name, O_CREAT | O_EXCL | flags, 0640, &(struct mq_attr){ .mq_maxmsg = 4, .mq_msgsize = 32 });

	EXPECT(queue >= 0, "%m");
	return queue;
}

static void take(mqd_t queue, const char *text, unsigned priority)
{
	char got[33] = "";
	unsigned rank;

	EXPECT(mq_receive(queue, got, 32, &rank) == (ssize_t)strlen(text), "%m");
	EXPECT(!strcmp(got, text) && rank == priority, "got %s at %u", got, rank);
}

static void *await_message(void *queue)
{
	take(*(mqd_t *)queue, "late", 2);
	return NULL;
}

int main(void)
{
	mqd_t closed = make("/closed", O_WRONLY), old = make("/twice", O_RDWR), new, awaited = make("/awaited", O_RDWR);
	int events = epoll_create1(0), status;
	struct epoll_event event = { EPOLLIN, { .u32 = 7 } };
	struct mq_attr attributes;
	struct stat before, after;
	pthread_t waiter;

	mq_send(closed, "low", 3, 1), mq_send(closed, "first", 5, 9), mq_send(closed, "", 0, 9), mq_send(closed, "third", 5, 9);
	fchmod(closed, 0460), fstat(closed, &before), mq_close(closed);
	mq_send(old, "old", 3, 0), mq_unlink("/twice");
	new = make("/twice", O_RDONLY | O_NONBLOCK);
	fcntl(new, F_SETFD, 0);
	epoll_ctl(events, EPOLL_CTL_ADD, new, &event);
	if (!fork()) {
		while (!may_go())
			usleep(100000);
		take(old, "old", 0);
		_exit(mq_setattr(old, &(struct mq_attr){ .mq_flags = O_NONBLOCK }, NULL));
	}
	pthread_create(&waiter, NULL, await_message, &awaited);
	disturbed();

	EXPECT((closed = mq_open("/closed", O_RDONLY | O_NONBLOCK)) >= 0, "%m");
	fstat(closed, &after), mq_getattr(closed, &attributes);
	EXPECT(after.st_mode == before.st_mode && after.st_uid == before.st_uid && after.st_gid == before.st_gid);
	EXPECT(!memcmp(&after.st_mtim, &before.st_mtim, sizeof(after.st_mtim)));
	EXPECT(attributes.mq_maxmsg == 4 && attributes.mq_msgsize == 32 && attributes.mq_curmsgs == 4);
	take(closed, "first", 9), take(closed, "", 9), take(closed, "third", 9), take(closed, "low", 1);

	EXPECT(wait(&status) > 0 && !status);
	mq_getattr(old, &attributes), fstat(old, &after);
	EXPECT(attributes.mq_flags == O_NONBLOCK && !attributes.mq_curmsgs && !after.st_nlink);

	EXPECT(fcntl(old, F_GETFD) == FD_CLOEXEC && fcntl(new, F_GETFD) == 0);
	EXPECT(mq_send(new, "", 0, 0) < 0 && errno == EBADF);
	EXPECT(mq_receive(new, (char[32]){ 0 }, 32, NULL) < 0 && errno == EAGAIN && !epoll_wait(events, &event, 1, 0));
	mq_send(mq_open("/twice", O_WRONLY), "new", 3, 0);
	EXPECT(epoll_wait(events, &event, 1, 0) == 1 && event.data.u32 == 7);
	take(new, "new", 0);

	mq_send(awaited, "late", 4, 2);
	return pthread_join(waiter, NULL);
}
