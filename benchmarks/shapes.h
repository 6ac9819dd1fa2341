/*
 * The stopwatch's other kinds. With "shared" its memory is an anonymous shared mapping, with "named" a file in
 * /dev/shm, and with "unlinked" such a file without a name. With "reserved" it also maps COUNT TiB as PROT_NONE. With
 * "threads", "processes" or "connections" it has COUNT idle ones, and with "read" or "written" COUNT open files.
 */
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

static long must(long result)
{
	if (result == -1) {
		perror("stopwatch");
		exit(1);
	}
	return result;
}

static void *memory_of(const char *kind, size_t size)
{
	int fd = -1;

	if (!strcmp(kind, "named") || !strcmp(kind, "unlinked"))
		must(ftruncate(fd = must(open("/dev/shm/stopwatch", O_RDWR | O_CREAT, 0600)), size));
	else if (strcmp(kind, "shared"))
		return aligned_alloc(4096, size);
	if (!strcmp(kind, "unlinked"))
		must(unlink("/dev/shm/stopwatch"));
	return (void *)must((long)mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0));
}

static void *idle(void *unused)
{
	for (;;)
		pause();
	return unused;
}

static void connect_to_self(int count)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t size = sizeof address;
	int listener = must(socket(AF_INET, SOCK_STREAM, 0));

	must(bind(listener, (void *)&address, size) | listen(listener, 1) | getsockname(listener, (void *)&address, &size));
	while (count--) {
		must(connect(must(socket(AF_INET, SOCK_STREAM, 0)), (void *)&address, size));
		must(accept(listener, NULL, NULL));
	}
}

static void open_files(const char *path, int count, int writes)
{
	must(mkdir(path, 0755));
	int folder = must(open(path, O_RDONLY));

	for (char name[16]; count--;) {
		snprintf(name, sizeof name, "%d", count);
		int fd = must(openat(folder, name, O_CREAT | (writes ? O_WRONLY : O_RDONLY), 0644));

		if (writes)
			must(write(fd, name, strlen(name)));
	}
	close(folder);
}

static void take_shape(const char *kind, int count, const char *folder)
{
	struct rlimit files;
	pthread_attr_t small;
	pthread_t thread;

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 256 << 10);
	if (!strcmp(kind, "reserved"))
		must((long)mmap(NULL, (size_t)count << 40, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	if (!strcmp(kind, "connections"))
		connect_to_self(count);
	if (!strcmp(kind, "read") || !strcmp(kind, "written"))
		open_files(folder, count, *kind == 'w');
	while (!strcmp(kind, "threads") && count--)
		must(-!!pthread_create(&thread, &small, idle, NULL));
	if (!strcmp(kind, "processes")) {
		int ends[2];

		must(pipe(ends));
		while (count--)
			if (!must(fork())) /* Each child ends with its parent. */
				_exit(close(ends[1]) || read(ends[0], ends, 1));
	}
}
