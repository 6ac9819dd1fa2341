/* A request of mq_notify sends its signal and its value once, when a message next reaches the empty queue. */
#include "case.h"
#include <mqueue.h>

static mqd_t request(const char *name, int waiting, struct sigevent event)
{
	mqd_t queue = mq_open(name, O_CREAT | O_RDWR, 0600, &(struct mq_attr){ .mq_maxmsg = 2, .mq_msgsize = 1 });

	while (waiting--)
		mq_send(queue, "x", 1, 0);
	EXPECT(!mq_notify(queue, &event), "%m");
	return queue;
}

int main(void)
{
	siginfo_t told;
	sigset_t set;

	sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
	mqd_t empty = request("/empty", 0, (struct sigevent){ .sigev_signo = SIGUSR1, .sigev_value.sival_ptr = &told });
	mqd_t full = request("/full", 2, (struct sigevent){ .sigev_signo = SIGUSR1, .sigev_value.sival_int = 7 });
	mqd_t silent = request("/silent", 1, (struct sigevent){ .sigev_notify = SIGEV_NONE });

	request("/fatal", 0, (struct sigevent){ .sigev_signo = SIGRTMIN });
	disturbed();
	EXPECT(sigtimedwait(&set, &told, &(struct timespec){ 0 }) < 0);
	mq_send(empty, "", 0, 0);
	EXPECT(sigtimedwait(&set, &told, &(struct timespec){ 0 }) == SIGUSR1 && told.si_value.sival_ptr == &told);
	mq_receive(full, &(char){ 0 }, 1, NULL), mq_receive(full, &(char){ 0 }, 1, NULL), mq_send(full, "", 0, 0);
	EXPECT(sigtimedwait(&set, &told, &(struct timespec){ 0 }) == SIGUSR1 && told.si_value.sival_int == 7);
	EXPECT(mq_notify(silent, &(struct sigevent){ .sigev_notify = SIGEV_NONE }) < 0 && errno == EBUSY);
}
