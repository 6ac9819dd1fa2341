/* A robust mutex in a mapped file stays held while its owner lives, and is reported once its owner has really died. */
#include "case.h"

int main(void)
{
	int file = open("mutex", O_CREAT | O_RDWR, 0600), locked[2], status;
	pthread_mutexattr_t attributes;
	pthread_mutex_t *mutex;
	pid_t owner;

	ftruncate(file, sizeof(*mutex));
	mutex = mmap(NULL, sizeof(*mutex), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutex_init(mutex, &attributes);
	pipe(locked);
	if (!(owner = fork())) {
		pthread_mutex_lock(mutex);
		write(locked[1], "x", 1);
		pause();
	}
	read(locked[0], &status, 1);
	disturbed();
	status = pthread_mutex_trylock(mutex);
	kill(owner, SIGKILL);
	wait(NULL);
	EXPECT(status == EBUSY, "%s", strerror(status));
	EXPECT(pthread_mutex_trylock(mutex) == EOWNERDEAD);
}
