/* It has asked for a signal when a message arrives. */
#include "case.h"
#include <mqueue.h>

int main(void)
{
	mqd_t queue = mq_open("/notifying", O_CREAT | O_RDWR, 0600, &(struct mq_attr){ .mq_maxmsg = 1, .mq_msgsize = 1 });
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 7 };
	siginfo_t told;
	sigset_t set;

	sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
	EXPECT(!mq_notify(queue, &event), "%m");
	disturbed();
	mq_send(queue, "", 0, 0);
	EXPECT(sigtimedwait(&set, &told, &(struct timespec){ 0 }) == SIGUSR1 && told.si_value.sival_int == 7);
}
