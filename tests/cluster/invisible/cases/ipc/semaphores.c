/* Each process's SEM_UNDO takes effect at its own exit, and a set says who used it last and whether anyone has. */
#include "case.h"
#include <sys/sem.h>

enum { COUNT = 120, LAST = COUNT - 1 };
static int set, done[2];

static void change(int number, int amount, int flags)
{
	EXPECT(!semop(set, &(struct sembuf){ number, amount, flags }, 1), "%m");
}

static void *hold_in_a_thread(void *unused)
{
	change(LAST, 5, SEM_UNDO);
	return unused;
}

static void first(void)
{
	pthread_t thread;

	change(0, -1, SEM_UNDO);
	change(1, 32767, 0), change(1, -32767, SEM_UNDO); /* the highest adjustment */
	change(2, 32767, SEM_UNDO), change(2, -1, 0), change(2, 1, SEM_UNDO); /* the lowest */
	pthread_create(&thread, NULL, hold_in_a_thread, NULL), pthread_join(thread, NULL);
}

static void second(void)
{
	change(0, -2, SEM_UNDO), change(3, -1, SEM_UNDO);
}

static pid_t holder(void (*work)(void))
{
	pid_t pid = fork();

	if (!pid) {
		work(), write(done[1], "", 1);
		for (;;)
			pause();
	}
	read(done[0], &(char){ 0 }, 1);
	return pid;
}

#define VALUE(number, wanted) EXPECT(semctl(set, number, GETVAL) == wanted, "it is %d", semctl(set, number, GETVAL))

int main(void)
{
	int unused = semget(IPC_PRIVATE, 2, 0600);
	struct semid_ds status;
	pid_t one, other, gone;

	set = semget(0x5e3a, COUNT, IPC_CREAT | 0640), pipe(done);
	semctl(set, 0, SETVAL, 4), semctl(set, 3, SETVAL, 3), semctl(unused, 1, SETVAL, 6);
	one = holder(first), other = holder(second);
	if (!(gone = fork()))
		change(3, -1, 0), change(4, 1, 0), _exit(0);
	waitpid(gone, NULL, 0), change(LAST, 1, 0);
	disturbed();

	EXPECT(semget(0x5e3a, 0, 0) == set);
	EXPECT(semctl(set, 0, GETPID) == other && semctl(set, 1, GETPID) == one && semctl(set, LAST, GETPID) == getpid());
	EXPECT(semctl(set, 3, GETPID) == gone && semctl(set, 4, GETPID) == gone && !semctl(set, 5, GETPID));
	EXPECT(!semctl(set, 0, IPC_STAT, &status) && status.sem_otime && status.sem_perm.mode == 0640);
	EXPECT(status.sem_perm.cuid == getuid() && status.sem_perm.uid == getuid() && status.sem_perm.gid == getgid());
	EXPECT(!semctl(unused, 0, IPC_STAT, &status) && !status.sem_otime && semctl(unused, 1, GETVAL) == 6);
	VALUE(0, 1), VALUE(1, 0), VALUE(2, 32767), VALUE(3, 1), VALUE(LAST, 6);
	kill(one, SIGKILL), waitpid(one, NULL, 0);
	VALUE(0, 2), VALUE(1, 32767), VALUE(2, 0), VALUE(3, 1), VALUE(LAST, 1);
	kill(other, SIGKILL), waitpid(other, NULL, 0);
	VALUE(0, 4), VALUE(3, 2), VALUE(4, 1);
}
