/* SysV queues keep their messages, their limit, and their last sender and receiver. */
#include "case.h"
#include <sys/msg.h>

static struct {
	long type;
	char text[8];
} message;

static void post(int queue, long type, const char *text)
{
	message.type = type, strcpy(message.text, text);
	EXPECT(!msgsnd(queue, &message, sizeof(message.text), IPC_NOWAIT), "%m");
}

static void take(int queue, long type, const char *text)
{
	EXPECT(msgrcv(queue, &message, sizeof(message.text), 0, 0) == sizeof(message.text), "%m");
	EXPECT(message.type == type && !strcmp(message.text, text), "got %ld %s", message.type, message.text);
}

int main(void)
{
	int used = msgget(IPC_PRIVATE, 0600), unread = msgget(IPC_PRIVATE, 0600), awaited = msgget(IPC_PRIVATE, 0600), ending;
	struct msqid_ds status;
	pid_t zombie, waiter;

	post(used, 3, "one"), post(used, 2, "two"), post(used, 1, "three"), post(unread, 9, "nine");
	if (!(zombie = fork()))
		take(used, 3, "one"), _exit(0);
	waitid(P_PID, zombie, &(siginfo_t){ 0 }, WEXITED | WNOWAIT);
	if (!(waiter = fork()))
		take(awaited, 4, "late"), _exit(0);
	msgctl(used, IPC_STAT, &status), status.msg_qbytes = 10, msgctl(used, IPC_SET, &status);
	disturbed();

	msgctl(used, IPC_STAT, &status);
	EXPECT(status.msg_qbytes == 10 && status.msg_qnum == 2 && status.msg_lspid == getpid() && status.msg_lrpid == zombie);
	take(used, 2, "two"), take(used, 1, "three");
	msgctl(unread, IPC_STAT, &status);
	EXPECT(status.msg_lspid == getpid() && !status.msg_lrpid && status.msg_stime && !status.msg_rtime);
	take(unread, 9, "nine"), post(awaited, 4, "late");
	EXPECT(waitpid(waiter, &ending, 0) == waiter && !ending);
}
