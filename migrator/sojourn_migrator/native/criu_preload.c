/*
 * The CRIU preload library, criu_preload.so. The keeper loads it into CRIU with LD_PRELOAD, and it changes CRIU's
 * behaviour by replacing functions of libc. This file starts the library, and each of the others has one job:
 *
 *     preload_user_ids.c      runs CRIU under the ids of the task's user, and says why
 *     preload_process_tree.c  restores sessions, subreapers and the statuses of zombies
 *     preload_descriptors.c   corrects how CRIU handles /dev/tty, eventfds and sockets
 *     preload_open_files.c    changes which files CRIU opens, and how
 *     preload_lazy_pages.c    hides the memory that the page stream transfers
 *     preload_shared_memory.c hides and hands over the shared memory that is pre-copied
 *     preload_ptrace.c        lets the keeper use CRIU as a tracer, and corrects CRIU's own tracing
 *     reservations.c          keeps CRIU from spending memory on address space that is only reserved
 *     tracer.c                makes system calls inside stopped threads
 *     vector_state.c          reads the SVE and SME state of a stopped arm64 thread
 *
 * keeper/criu_launcher.py sets the environment variables that these files read.
 */
#include "criu_preload.h"

pid_t criu_pid;
int tracer_socket = -1, is_tracing;

/*
 * Open an idle perf event before the freeze, and leave it open. CRIU sets a hardware breakpoint in each process, and a
 * breakpoint is a perf event. A host's first per-thread event waits for an RCU grace period, of up to 30 ms.
 */
static void open_perf_event(void)
{
	struct perf_event_attr idle = {
		.size = sizeof(idle), .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY, .disabled = 1, .exclude_kernel = 1
	};

	syscall(SYS_perf_event_open, &idle, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
}

__attribute__((constructor)) static void initialize(void)
{
	static const int sent_by_users[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP };
	sigset_t blocked;

	/* The user may signal CRIU once it has their ids, and if CRIU dies during a dump, the task can die too. */
	sigemptyset(&blocked);
	for (unsigned index = 0; index < sizeof(sent_by_users) / sizeof(int); index++)
		sigaddset(&blocked, sent_by_users[index]);
	sigaddset(&blocked, SIGXFSZ); /* The keeper ends a dump early by setting CRIU's file size limit to zero. */
	sigprocmask(SIG_BLOCK, &blocked, NULL);
	open_perf_event();
	criu_pid = getpid();
	tracer_socket = atoi(getenv("SOJOURN_TRACER") ?: "-1");
	take_user_ids();
	unsetenv("LD_PRELOAD");
}
