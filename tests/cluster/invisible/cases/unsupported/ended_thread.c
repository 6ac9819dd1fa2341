/* A file in /proc describes a thread that has ended. */
#include "case.h"

static void *open_own_file(void *fd)
{
	*(int *)fd = open("/proc/thread-self/stat", O_RDONLY);
	return NULL;
}

int main(void)
{
	pthread_t thread;
	char byte;
	int fd;

	pthread_create(&thread, NULL, open_own_file, &fd);
	pthread_join(thread, NULL);
	disturbed();
	EXPECT(read(fd, &byte, 1) < 0 && errno == ESRCH);
}
