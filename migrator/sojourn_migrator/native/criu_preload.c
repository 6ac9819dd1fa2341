/*
 * The preload library: preloaded into CRIU, so that it acts under the ids of the task's user, with root's capabilities.
 *
 * CRIU opens a task's files itself, and a share may deny root. It also has to read another user's limits, which without
 * CAP_SYS_RESOURCE only the same ids may. Its own mode for other users, --unprivileged, drops the clocks and more, so it
 * is told that it still is root. The user cannot trace it: it has capabilities, and is not dumpable.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/perf_event.h>
#include <linux/ptrace.h>
#include <linux/securebits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tracer.h"

#define IMAGES "/proc/1/cwd/scratch/images" /* the keeper is the pod's first process */
#define MASTER "dev/pts/master-"
#define HANDED "proc/1/cwd/scratch/images/handed-"

static unsigned uid, gid;
static int setting = -1;
static int tracer = -1; /* the socket on which the keeper asks for system calls in the task */
static int has_traced;
static pid_t criu;

uid_t getuid(void)
{
	return 0;
}

uid_t geteuid(void)
{
	return 0;
}

/* Reading smaps walks a process's page tables, which is too slow to do twice. So the keeper gets a copy of what CRIU reads. */
static int copy_of_smaps(int process, int smaps)
{
	static char text[64 << 10];
	char path[64], target[64] = "";
	ssize_t size = -1;
	int copy;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", process);
	if (readlink(path, target, sizeof(target) - 1) <= 0)
		return smaps;
	snprintf(path, sizeof(path), "smaps-%d", atoi(target + strcspn(target, "123456789")));
	if ((copy = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600)) >= 0)
		while ((size = read(smaps, text, sizeof(text))) > 0 && write(copy, text, size) == size)
			;
	close(smaps);
	return size || lseek(copy, 0, SEEK_SET) ? -1 : copy;
}

static int keeper_descriptor(int fd)
{
	int keeper = syscall(SYS_pidfd_open, 1, 0), copy = syscall(SYS_pidfd_getfd, keeper, fd, 0);

	syscall(SYS_close, keeper);
	return copy;
}

/* Takes a file that the keeper has opened ahead. In supplements, terminals/sessions.py and descriptors/unnamed.py say why. */
static int take_from_keeper(const char *name)
{
	char path[96], number[16] = "";

	snprintf(path, sizeof(path), IMAGES "/%s", name);
	return readlink(path, number, sizeof(number) - 1) > 0 ? keeper_descriptor(atoi(number)) : -1;
}

/* In a dump, /dev/tty is reported as /dev/null, so that CRIU saves its path and flags and nothing else. */
int fstat64(int fd, struct stat64 *status)
{
	int result = syscall(SYS_fstat, fd, status);

	if (!result && has_traced && S_ISCHR(status->st_mode) && status->st_rdev == makedev(5, 0))
		status->st_rdev = makedev(1, 3);
	return result;
}

/*
 * The pod's host name and IPC limits are set through /proc/sys, which goes by the effective id and by no capability.
 * So CRIU is root from opening such a file until it closes it.
 */
int openat64(int folder, const char *path, int flags, ...)
{
	struct statfs kind;
	va_list rest;
	int fd;

	if ((!strncmp(path, MASTER, strlen(MASTER)) || !strncmp(path, HANDED, strlen(HANDED))) && getenv("SOJOURN_RESTORES"))
		return take_from_keeper(strrchr(path, '/') + 1);
	/* A dump opens each of the task's files again to read its start, which must not change its access time. */
	if (has_traced && flags == O_RDONLY && !strncmp(path, "fd/", 3) &&
	    (fd = syscall(SYS_openat, folder, path, O_NOATIME, 0)) >= 0)
		return fd;
	/* The keeper may have written a list of files with its own connections in it. See socketpair(). */
	if (flags == O_RDONLY && !strcmp(path, "files.img") && (fd = syscall(SYS_openat, folder, "files-amended", flags)) >= 0)
		return fd;
	if (flags == O_RDONLY && !strcmp(path, "remap-fpath.img") && (fd = syscall(SYS_openat, folder, "remaps-amended", flags)) >= 0)
		return fd;
	va_start(rest, flags);
	fd = syscall(SYS_openat, folder, path, flags, va_arg(rest, int));
	va_end(rest);
	if (fd >= 0 && has_traced && !strcmp(path, "smaps") && !getenv("SOJOURN_RESTORES"))
		return copy_of_smaps(folder, fd);
	if (fd >= 0 || errno != EACCES || fstatfs(folder, &kind) || kind.f_type != PROC_SUPER_MAGIC ||
	    syscall(SYS_setresuid, -1, 0, -1))
		return fd;
	if ((setting = syscall(SYS_openat, folder, path, flags, 0)) < 0)
		syscall(SYS_setresuid, -1, uid, -1);
	return setting;
}

/*
 * CRIU gives an orphan its session through a helper that then exits. The shepherd must be a subreaper by then, and CRIU
 * makes it one only later: the orphan would go to the keeper, and the next dump would leave it out.
 *
 * So with the terminal. Only a process that is forked after its leader has taken it has it as its controlling one.
 */
pid_t setsid(void)
{
	const char *terminal = getenv("SOJOURN_TERMINAL");
	pid_t session = syscall(SYS_setsid);

	if (getppid() == criu) {
		prctl(PR_SET_CHILD_SUBREAPER, 1);
		if (terminal)
			close(open(terminal, O_RDWR));
	} else {
		char link[96];

		snprintf(link, sizeof(link), IMAGES "/terminal-%d", session);
		close(open(link, O_RDWR));
	}
	return session;
}

static void exit_with(int ignored __attribute__((unused)), void *status)
{
	_exit((long)status);
}

/*
 * Each process that CRIU restores calls this once, before any of them exits. supplements/tree leaves files in CRIU's
 * working folder for a process that must adopt orphans by then, and for a zombie whose status CRIU would cut to 7 bits.
 */
pid_t getpgrp(void)
{
	char path[32], status[4] = "";
	int cause = errno, fd;

	snprintf(path, sizeof(path), "adopter-%d", getpid());
	if (!access(path, F_OK))
		prctl(PR_SET_CHILD_SUBREAPER, 1);
	snprintf(path, sizeof(path), "status-%d", getpid());
	if ((fd = open(path, O_RDONLY)) >= 0) {
		if (read(fd, status, sizeof(status) - 1) > 0)
			on_exit(exit_with, (void *)atol(status));
		close(fd);
	}
	errno = cause;
	return getpgid(0);
}

/* The areas of a process that the keeper has listed, in CRIU's working folder: each start, and then its end. */
static const uint64_t *hidden_of(int pagemap, size_t *count)
{
	static uint64_t *edges;
	static size_t size;
	static int known;
	char path[64], target[64] = "";
	struct stat status;
	int pid = 0, fd;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", pagemap);
	if (readlink(path, target, sizeof(target) - 1) > 0)
		sscanf(target + strcspn(target, "123456789"), "%d/pagemap", &pid);
	if (pid != known) {
		if (size)
			munmap(edges, size);
		known = pid;
		size = 0;
		snprintf(path, sizeof(path), "hidden-%d", pid);
		if ((fd = open(path, O_RDONLY)) >= 0) {
			if (!fstat(fd, &status) && (edges = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)) != MAP_FAILED)
				size = status.st_size;
			close(fd);
		}
	}
	*count = size / sizeof(*edges);
	return edges;
}

/*
 * Even a lazy dump lists every page and splices it into a pipe, which would be most of a large task's freeze. So when
 * CRIU asks which pages exist, it hears of none where the page stream takes them itself.
 */
int ioctl(int fd, unsigned long request, ...)
{
	static const unsigned PAGEMAP_SCAN = 0xc0606610;
	enum { START = 2, END, WALK_END, ANY_OF = 10 };
	uint64_t *words, end;
	size_t low = 0, high, count;
	va_list rest;
	int result;

	va_start(rest, request);
	words = va_arg(rest, uint64_t *);
	va_end(rest);
	if ((unsigned)request != PAGEMAP_SCAN || !words[ANY_OF])
		return syscall(SYS_ioctl, fd, request, words);
	const uint64_t *edges = hidden_of(fd, &count);

	for (high = count; low < high;)
		if (edges[(low + high) / 2] <= words[START])
			low = (low + high) / 2 + 1;
		else
			high = (low + high) / 2;
	end = words[END];
	if (low < count && edges[low] < end)
		words[END] = edges[low];
	words[WALK_END] = words[END];
	result = low % 2 ? 0 : syscall(SYS_ioctl, fd, request, words);
	words[END] = end;
	return result;
}

/*
 * Only a thread's tracer can make calls in it, and during a dump or a restore that is CRIU. So while CRIU waits for the
 * answer to a notification, which it begins with a peek, it makes the calls that the keeper asks for.
 */
ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
	struct pollfd both[] = { { .fd = fd, .events = POLLIN }, { .fd = tracer, .events = POLLIN } };

	while (!buffer && getpid() == criu && poll(both, 2, -1) > 0 && both[1].revents) {
		has_traced = 1;
		if (!answer_requests(tracer))
			both[1].fd = -1;
	}
	return syscall(SYS_recvfrom, fd, buffer, size, flags, NULL, NULL);
}

/* However a dump ends, the keeper is told before the first thread goes on, and can undo what the dump has changed. */
static void before_release(void)
{
	has_traced = 0;
	if (send(tracer, "+", 1, MSG_NOSIGNAL) == 1)
		while (answer_requests(tracer))
			;
}

/*
 * CRIU lets a thread that it has just seized take a pending stop signal, and discards that. The kernel would hand out a
 * pending signal with a lower number first, which would be lost. So all others are blocked for that step.
 */
static long take_stop_signal(pid_t thread)
{
	uint64_t mask, others;
	siginfo_t ignored;
	long result;

	if (syscall(SYS_ptrace, PTRACE_GETSIGMASK, thread, 8, &mask))
		return -1;
	others = mask | ~(1ull << (SIGTSTP - 1));
	syscall(SYS_ptrace, PTRACE_SETSIGMASK, thread, 8, &others);
	if (!(result = syscall(SYS_ptrace, PTRACE_CONT, thread, 0, 0)))
		syscall(SYS_waitid, P_PID, thread, &ignored, WSTOPPED | WEXITED | WNOWAIT | __WALL, NULL);
	syscall(SYS_ptrace, PTRACE_SETSIGMASK, thread, 8, &mask);
	return result;
}

/*
 * In the last steps of a restore only CRIU's tracing holds the copy. Were CRIU killed there, the copy would run while its
 * keeper told the source that it never had. So it dies with CRIU, until that lets it go.
 */
long ptrace(int request, pid_t pid, void *address, unsigned long data)
{
	static long (*real)(int, pid_t, void *, unsigned long);
	static pid_t seized;

	if (!real)
		real = dlsym(RTLD_NEXT, "ptrace");
	if ((request == PTRACE_SEIZE || request == PTRACE_SETOPTIONS) && getenv("SOJOURN_RESTORES"))
		data |= PTRACE_O_EXITKILL;
	if (request == PTRACE_DETACH && has_traced && !getenv("SOJOURN_RESTORES"))
		before_release();
	if (request == PTRACE_CONT && pid == seized && !data && !has_traced && !getenv("SOJOURN_RESTORES"))
		return take_stop_signal(pid);
	long result = real(request, pid, address, data);
	siginfo_t *cause = (siginfo_t *)data;

	/* CRIU cannot dump a process that its terminal has stopped. supplements/tree restores the true signal. */
	if (request == PTRACE_GETSIGINFO && !result && cause->si_code >> 8 == PTRACE_EVENT_STOP) {
		seized = pid;
		if (cause->si_signo == SIGTTIN || cause->si_signo == SIGTTOU)
			cause->si_signo = SIGSTOP;
	}
	return result;
}

/* CRIU's images have no semaphore mode, so the keeper marks it by this count, and adds the real count afterwards. */
int eventfd(unsigned count, int flags)
{
	enum { SEMAPHORE = 1 };

	return count == UINT32_MAX ? syscall(SYS_eventfd2, 0, flags | SEMAPHORE) : syscall(SYS_eventfd2, count, flags);
}

/*
 * CRIU turns SO_REUSEPORT on for every socket that it restores, and never off again for a TCP connection. Repair mode
 * can bind without the option. The keeper turns the option on where the task had it.
 */
int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	static const int off;

	if (level == IPPROTO_TCP && name == TCP_REPAIR && getenv("SOJOURN_RESTORES") && *(const int *)value == TCP_REPAIR_ON)
		syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEPORT, &off, sizeof(off));
	return syscall(SYS_setsockopt, fd, level, name, value, size);
}

/*
 * CRIU restores a Unix connection as a new pair, without the names and credentials of its ends. Where the keeper has made
 * a true copy, it has put its own two descriptors into the type: 13 bits each, above the type's 4, and the top bit set.
 */
int socketpair(int family, int type, int protocol, int ends[2])
{
	if (type >= 0)
		return syscall(SYS_socketpair, family, type, protocol, ends);
	for (int end = 0; end < 2; end++)
		ends[end] = keeper_descriptor((unsigned)type >> (4 + 13 * end) & 0x1fff);
	return ends[0] < 0 || ends[1] < 0 ? -1 : 0;
}

int close(int fd)
{
	if (fd >= 0 && fd == setting) {
		setting = -1;
		syscall(SYS_setresuid, -1, uid, -1);
	}
	return syscall(SYS_close, fd);
}

/*
 * CRIU sets a hardware breakpoint in each process, which is a perf event. The first event of a host that follows a
 * thread waits for an RCU grace period, of up to 30 ms. So an idle one is opened before the freeze, and stays open.
 */
static void open_perf_event(void)
{
	struct perf_event_attr idle = {
		.size = sizeof(idle), .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY, .disabled = 1, .exclude_kernel = 1
	};

	syscall(SYS_perf_event_open, &idle, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

__attribute__((constructor)) static void take_ids(void)
{
	const char *ids = getenv("SOJOURN_IDS");
	static const int sent_by_people[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP };
	sigset_t blocked;

	/* The user may now signal CRIU, and its death in a dump can be the task's. */
	sigemptyset(&blocked);
	for (unsigned index = 0; index < sizeof(sent_by_people) / sizeof(int); index++)
		sigaddset(&blocked, sent_by_people[index]);
	sigaddset(&blocked, SIGXFSZ); /* the keeper ends a dump early by limiting the size of its files */
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	open_perf_event();
	criu = getpid();
	tracer = atoi(getenv("SOJOURN_TRACER") ?: "-1");
	if (!ids || sscanf(ids, "%u:%u", &uid, &gid) != 2 ||
	    (uid && (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) || setresgid(gid, gid, gid) ||
		     setresuid(uid, uid, uid) || prctl(PR_SET_DUMPABLE, 0)))) {
		perror("CRIU cannot take the user's ids");
		_exit(125);
	}
	unsetenv("LD_PRELOAD");
}
