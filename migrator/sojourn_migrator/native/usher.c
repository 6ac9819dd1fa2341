/*
 * The usher is a library that is preloaded into an MPI job. usher_init.c checks each rank in MPI_Init, and this part
 * makes all of MPICH's ranks return from MPI_Finalize.
 *
 * In MPI_Finalize, MPICH 4.0 closes its UCX endpoints, and then waits at the launcher's barrier in a plain read(). Over
 * TCP an endpoint closes only once the peer has answered, which a peer in that read() never does. A rank that closes
 * its endpoints a moment after another rank therefore spins for ever. The usher keeps UCX answering during that read().
 */
#include "usher.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_WORKERS 64 /* MPICH has one UCX worker for each of its channels. */

static void *workers[MAX_WORKERS];
static unsigned count;
static unsigned (*progress)(void *);
static ssize_t (*real_read)(int, void *, size_t);
/* The socket to the launcher. It is set when the first endpoint closes, until the first worker is destroyed. */
static int launcher_socket = -1;

#define REAL(function) ((__typeof__(&function))find_real(#function, __builtin_return_address(0)))

/* Remember each worker that MPI creates. UCX's status type is a packed enumeration, and so is one byte. */
signed char ucp_worker_create(void *context, const void *parameters, void **worker)
{
	signed char status = REAL(ucp_worker_create)(context, parameters, worker);
	Dl_info caller;

	/* Skip the workers of other libraries and of Open MPI, which another thread may be using. */
	if (!status && getenv("PMI_FD") && count < MAX_WORKERS && dladdr(__builtin_return_address(0), &caller) &&
	    strstr(caller.dli_fname, "/libmpi")) {
		workers[count++] = *worker;
		progress = find_real("ucp_worker_progress", __builtin_return_address(0));
	}
	return status;
}

void *ucp_disconnect_nb(void *endpoint)
{
	const char *fd = getenv("PMI_FD");

	if (fd && count)
		launcher_socket = atoi(fd);
	return REAL(ucp_disconnect_nb)(endpoint);
}

void ucp_worker_destroy(void *worker)
{
	for (unsigned index = 0; index < count; index++)
		if (workers[index] == worker) {
			workers[index] = workers[--count];
			launcher_socket = -1;
		}
	REAL(ucp_worker_destroy)(worker);
}

/* Look up read() at start-up, because read() may be called in a signal handler, and dlsym() may not. */
__attribute__((constructor)) static void find_read(void)
{
	real_read = real_dlsym(RTLD_NEXT, "read");
}

ssize_t read(int fd, void *buffer, size_t size)
{
	struct pollfd reply = { .fd = fd, .events = POLLIN };

	if (!real_read) /* Another library's constructor has called read() before ours has run. */
		find_read();
	if (fd >= 0 && fd == launcher_socket)
		for (unsigned events = 1; poll(&reply, 1, events ? 0 : 5) <= 0;) {
			events = 0;
			for (unsigned index = 0; index < count; index++)
				events += progress(workers[index]);
		}
	return real_read(fd, buffer, size);
}
