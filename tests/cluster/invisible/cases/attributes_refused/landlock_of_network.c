/* Its sandbox bars only TCP, and root makes it without NoNewPrivs. It polls with epoll, like an event loop. */
#include "attributes_refused/sandbox.h"

#include <sys/epoll.h>

int main(void)
{
	struct epoll_event event;
	int epoll = epoll_create1(0);

	EXPECT(!getuid() || !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	sandbox(0, 1);
	for (say_ready(); !may_go();)
		EXPECT(!epoll_wait(epoll, &event, 1, 100), "%m\n");
}
