/* Only its second thread is in a sandbox, where it waits in a call that a stop would cut short. */
#include "attributes_refused/sandbox.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

static int news;
static pthread_barrier_t confined;

static void *run(void *unused)
{
	struct epoll_event event = { EPOLLIN };
	int epoll = epoll_create1(0);

	EXPECT(!epoll_ctl(epoll, EPOLL_CTL_ADD, news, &event) && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	sandbox(1 << 7, 0); /* making folders */
	pthread_barrier_wait(&confined);
	EXPECT(epoll_wait(epoll, &event, 1, -1) == 1, "%m\n");
	EXPECT(mkdir("folder", 0700) && errno == EACCES);
	return unused;
}

int main(void)
{
	pthread_t thread;

	news = eventfd(0, 0);
	pthread_barrier_init(&confined, NULL, 2);
	pthread_create(&thread, NULL, run, NULL);
	pthread_barrier_wait(&confined);
	disturbed();
	eventfd_write(news, 1);
	pthread_join(thread, NULL);
}
