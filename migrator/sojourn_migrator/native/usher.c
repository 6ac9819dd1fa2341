/*
 * The usher: preloaded into MPICH's ranks, so that all of them get out of MPI_Finalize.
 *
 * There MPICH 4.0 closes its UCX endpoints, and then waits at the launcher's barrier in a plain read(). Over TCP an
 * endpoint closes only once the peer has answered, which a peer in that read() never does. So a rank that closes a moment
 * after another spins for ever. The usher keeps UCX answering during that wait, and does nothing at any other time.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_WORKERS 64 /* MPICH has one for each of its channels */

static void *workers[MOST_WORKERS];
static unsigned count;
static unsigned (*progress)(void *);
static ssize_t (*real_read)(int, void *, size_t);
static int launcher = -1; /* its socket, from the first endpoint's closing until the first worker's end */

/* Where MPI came by dlopen(), as in Python, UCX is not among the next objects but only among the caller's own. */
static void *real(const char *name, void *caller)
{
	void *found = dlsym(RTLD_NEXT, name), *library;
	Dl_info place;

	if (!found && dladdr(caller, &place) && (library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD))) {
		found = dlsym(library, name);
		dlclose(library);
	}
	return found;
}

#define REAL(function) ((__typeof__(&function))real(#function, __builtin_return_address(0)))

/* UCX's status is a packed enumeration. */
signed char ucp_worker_create(void *context, const void *parameters, void **worker)
{
	signed char status = REAL(ucp_worker_create)(context, parameters, worker);
	Dl_info caller;

	/* A worker of another library's may be in use by another thread. */
	if (!status && count < MOST_WORKERS && dladdr(__builtin_return_address(0), &caller) &&
	    strstr(caller.dli_fname, "/libmpi")) {
		workers[count++] = *worker;
		progress = real("ucp_worker_progress", __builtin_return_address(0));
	}
	return status;
}

void *ucp_disconnect_nb(void *endpoint)
{
	const char *fd = getenv("PMI_FD");

	if (fd && count)
		launcher = atoi(fd);
	return REAL(ucp_disconnect_nb)(endpoint);
}

void ucp_worker_destroy(void *worker)
{
	for (unsigned index = 0; index < count; index++)
		if (workers[index] == worker) {
			workers[index] = workers[--count];
			launcher = -1;
		}
	REAL(ucp_worker_destroy)(worker);
}

/* At the start, since read() may be called in a signal handler, and dlsym() may not. */
__attribute__((constructor)) static void find_read(void)
{
	real_read = dlsym(RTLD_NEXT, "read");
}

ssize_t read(int fd, void *buffer, size_t size)
{
	struct pollfd reply = { .fd = fd, .events = POLLIN };

	if (!real_read) /* in another library's constructor */
		find_read();
	if (fd >= 0 && fd == launcher)
		for (unsigned events = 1; poll(&reply, 1, events ? 0 : 5) <= 0;) {
			events = 0;
			for (unsigned index = 0; index < count; index++)
				events += progress(workers[index]);
		}
	return real_read(fd, buffer, size);
}
