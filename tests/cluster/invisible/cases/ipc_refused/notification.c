/* It has asked for a thread to be started when a message arrives. */
#include "case.h"
#include <mqueue.h>

static void notified(union sigval value)
{
	_exit(value.sival_int != 7 || !may_go());
}

int main(void)
{
	mqd_t queue = mq_open("/notifying", O_CREAT | O_RDWR, 0600, &(struct mq_attr){ .mq_maxmsg = 1, .mq_msgsize = 1 });
	struct sigevent event = { .sigev_notify = SIGEV_THREAD, .sigev_notify_function = notified, .sigev_value = { 7 } };

	EXPECT(!mq_notify(queue, &event), "%m");
	disturbed();
	mq_send(queue, "", 0, 0), sleep(60);
	return 1;
}
