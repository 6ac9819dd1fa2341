/* Its threads have NoNewPrivs, so the pre-flight check examines them. None may notice that. */
#include "case.h"

#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static int ends[2], timed[2], full[2];
static char block[1 << 20];

static void *run(void *kind)
{
	struct epoll_event event = { EPOLLIN };
	int epoll = epoll_create1(0);

	EXPECT(!epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event));
	if ((long)kind < 2)
		EXPECT(epoll_wait(epoll, &event, 1, kind ? 600000 : -1) == 1, "%m\n");
	else if ((long)kind == 2)
		EXPECT(read(timed[0], &event, 1) == 1, "%m\n");
	else
		EXPECT(write(full[1], block, sizeof(block)) == sizeof(block));
	return NULL;
}

int main(void)
{
	pthread_t threads[4];

	EXPECT(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !pipe(ends) && !pipe(full) && !socketpair(AF_UNIX, SOCK_STREAM, 0, timed));
	EXPECT(!setsockopt(timed[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 600 }, sizeof(struct timeval)));
	for (long kind = 0; kind < 4; kind++)
		pthread_create(&threads[kind], NULL, run, (void *)kind);
	disturbed();
	EXPECT(write(ends[1], "", 1) == 1 && write(timed[1], "", 1) == 1);
	for (size_t got = 0; got < sizeof(block);)
		got += read(full[0], block, sizeof(block));
	for (int kind = 0; kind < 4; kind++)
		pthread_join(threads[kind], NULL);
}
