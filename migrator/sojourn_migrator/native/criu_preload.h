/* The declarations that the files of the CRIU preload library share. criu_preload.c lists those files. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/ioctl.h>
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

#define IMAGES "/proc/1/cwd/scratch/images" /* The keeper is PID 1 of the pod. */

/* An exported symbol would replace any symbol of the same name in CRIU's other libraries, so these are hidden. */
#pragma GCC visibility push(hidden)

/* The PID of CRIU's main process. The processes that CRIU forks inherit this library. */
extern pid_t criu_pid;
/* The socket on which the keeper requests system calls in the task. */
extern int tracer_socket;
/* Set by the keeper's first request, which shows that CRIU has stopped the task. A dump clears it when it detaches. */
extern int is_tracing;

void take_user_ids(void);
int open_sysctl_as_root(int folder, const char *path, int flags);
int copy_keeper_fd(int fd);
int skips_object(int fd);
int take_shared_memory(int images, const char *inode);

#pragma GCC visibility pop
