/* The namespace's limits and next ids, objects beyond the usual limits, and objects that another user has made. */
#include "case.h"
#include <mqueue.h>
#include <sys/msg.h>
#include <sys/shm.h>
#include <sys/stat.h>

static void set(const char *path, int value)
{
	int fd = open(path, O_WRONLY);

	EXPECT(dprintf(fd, "%d", value) > 0, "%m");
	close(fd);
}

int main(void)
{
	struct mq_attr attributes = { .mq_maxmsg = 50, .mq_msgsize = 8 };
	struct msqid_ds queue_status;
	struct shmid_ds segment_status;
	struct stat status;

	set("/proc/sys/kernel/msgmnb", 99999), set("/proc/sys/fs/mqueue/msg_max", 50);
	setegid(4321), seteuid(1234);
	int queue = msgget(IPC_PRIVATE, 0600), segment = shmget(IPC_PRIVATE, 1, 0600);
	mqd_t long_queue = mq_open("/long", O_CREAT | O_RDWR, 0600, &attributes);

	seteuid(0), setegid(0), set("/proc/sys/kernel/msg_next_id", 77);
	shmctl(segment, IPC_STAT, &segment_status), segment_status.shm_perm.uid = 55, shmctl(segment, IPC_SET, &segment_status);
	disturbed();

	EXPECT(!shmctl(segment, IPC_STAT, &segment_status) && segment_status.shm_perm.uid == 55);
	EXPECT(segment_status.shm_perm.cuid == 1234 && segment_status.shm_perm.cgid == 4321);
	EXPECT(!msgctl(queue, IPC_STAT, &queue_status) && queue_status.msg_qbytes == 99999 && queue_status.msg_perm.cuid == 1234);
	EXPECT(msgget(IPC_PRIVATE, 0600) == 77 && !msgctl(77, IPC_STAT, &queue_status) && queue_status.msg_qbytes == 99999);
	EXPECT(!mq_getattr(long_queue, &attributes) && attributes.mq_maxmsg == 50);
	EXPECT(!fstat(long_queue, &status) && status.st_uid == 1234 && status.st_gid == 4321);
}
