/*
 * This part of the usher ends a rank whose launcher does not fit its MPI library, before MPI_Init returns.
 *
 * An MPI library that cannot talk to its launcher reports no error. It concludes that there is no launcher, so each
 * process becomes rank 0 of 1 and does the whole computation. Nothing short of initializing MPI shows this reliably:
 * the library may be loaded at any time, and two builds of one MPI may speak different protocols.
 */
#include "usher.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SOJOURN_FAILED 125
#define MPICH_COMM_WORLD 0x44000000
#define STANDARD_COMM_WORLD 0x101 /* in the ABI that MPI 5.0 defines */
#define NO_PORT "sojourn " /* the beginning of the PMI_PORT that cli/launchers.py sets */
#define UCX_PREFIX "ucp_" /* the beginning of the names of UCX's functions that usher.c replaces */

/* A handle is an int in MPICH's ABI and a pointer in the others. Either is passed in one register. */
typedef intptr_t handle;

#define CALL(library, name, ...) ((int (*)())find_in(library, name))(__VA_ARGS__)

/* Return the library's MPI_COMM_WORLD, or 0 if its ABI is unknown, as that of a serial program's dummy MPI is. */
static handle world_of(const struct link_map *library)
{
	int (*abi_version)(int *, int *) = find_in(library, "PMPI_Abi_get_version"), major, minor;
	void *open_mpi = find_in(library, "ompi_mpi_comm_world");

	if (abi_version && !abi_version(&major, &minor) && major > 0)
		return STANDARD_COMM_WORLD;
	if (open_mpi) /* If the program has its own copy of this object, the library uses that copy. */
		return (handle)(real_dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world") ?: open_mpi);
	return find_in(library, "MPIR_Dup_fn") ? MPICH_COMM_WORLD : 0;
}

/* Return whether a launcher has started this process as one of several. */
static int is_one_of_several(void)
{
	const char *size = getenv("OMPI_COMM_WORLD_SIZE") ?: getenv("PMI_SIZE"), *berths = getenv("SOJOURN_BERTHS");

	if (size)
		return atoi(size) > 1;
	return getenv("PMI_ID") && berths && strchr(berths, ','); /* With -pmi-port, Hydra does not give the size. */
}

static void end_if_alone(const struct link_map *library, int size)
{
	if (size != 1 || !is_one_of_several())
		return;
	dprintf(STDERR_FILENO,
		"sojourn: %s's mpirun does not fit %s, so each process would run alone, as rank 0 of 1. "
		"Name the launcher that belongs to that library: sojourn run --mpi -n N -- MPIRUN PROGRAM.%s\n",
		getenv("OMPI_COMM_WORLD_SIZE") ? "Open MPI" : "MPICH", library->l_name,
		world_of(library) == MPICH_COMM_WORLD && find_in(library, "PMIx_server_init") ?
			" This MPICH is built for PMIx, which its own mpirun lacks. "
			"Use Open MPI 5's, or an MPICH that is built without PMIx." : "");
	_exit(SOJOURN_FAILED);
}

static int check_world(void *init, int status)
{
	const struct link_map *library = object_at(init);
	handle world = status ? 0 : world_of(library);
	int size;

	if (world && !CALL(library, "PMPI_Comm_size", world, &size))
		end_if_alone(library, size);
	return status;
}

static int check_session(void *init, int status, const void *session)
{
	const struct link_map *library = object_at(init);
	handle world = status ? 0 : world_of(library), group = 0;
	int size = 0;

	if (world && !CALL(library, "PMPI_Group_from_session_pset",
			   world == MPICH_COMM_WORLD ? *(int *)session : *(handle *)session, "mpi://WORLD", &group)) {
		CALL(library, "PMPI_Group_size", group, &size);
		CALL(library, "PMPI_Group_free", &group);
		end_if_alone(library, size);
	}
	return status;
}

/* Return the real function, and remove the PMI_PORT that stops an MPICH which the usher cannot check. */
static void *prepare(const char *name, const void *caller)
{
	const char *port = getenv("PMI_PORT");
	void *init = find_real(name, caller);

	if (!init) {
		/*
		 * A weak reference binds to the usher too. An indirect function cannot make it NULL, because the loader
		 * may call the resolver for another library before it has relocated the usher.
		 */
		dprintf(STDERR_FILENO,
			"sojourn: the program calls %s, but has loaded no library that has it. If the program tests for "
			"MPI with a weak reference, start it without Sojourn's usher.so: env -u LD_PRELOAD PROGRAM.\n",
			name);
		_exit(SOJOURN_FAILED);
	}
	if (port && !strncmp(port, NO_PORT, strlen(NO_PORT)))
		unsetenv("PMI_PORT");
	return init;
}

/* Fortran's bindings and profilers call the names that begin with PMPI. */
#define REPLACE(name, parameters, check)                                        \
	static int checked_##name parameters                                    \
	{                                                                       \
		int(*init) parameters = prepare(#name, __builtin_return_address(0)); \
		return check;                                                   \
	}                                                                       \
	int name parameters __attribute__((alias("checked_" #name)));
#define REPLACE_BOTH(name, parameters, check) REPLACE(name, parameters, check) REPLACE(P##name, parameters, check)

REPLACE_BOTH(MPI_Init, (int *count, char ***words), check_world(init, init(count, words)))
REPLACE_BOTH(MPI_Init_thread, (int *count, char ***words, int wanted, int *given),
	     check_world(init, init(count, words, wanted, given)))
REPLACE_BOTH(MPI_Session_init, (handle info, handle on_error, void *session),
	     check_session(init, init(info, on_error, session), session))

/* Compare without the C library: a sanitizer replaces strncmp(), and calls dlsym() before its replacement works. */
static int begins_with(const char *name, const char *prefix)
{
	while (*prefix && *prefix == *name)
		prefix++, name++;
	return !*prefix;
}

static void *replacement_of(const char *name)
{
#define MATCH(function) begins_with(name, #function) && !name[sizeof #function - 1] ? (void *)checked_##function :
#define MATCH_BOTH(function) MATCH(function) MATCH(P##function)
	return MATCH_BOTH(MPI_Init) MATCH_BOTH(MPI_Init_thread) MATCH_BOTH(MPI_Session_init) NULL;
}

/* Return whether a search with RTLD_NEXT from the caller gets as far as the usher. */
static int next_reaches(const struct link_map *usher, const struct link_map *caller, const char *name)
{
	const struct link_map *object = caller ? caller->l_next : NULL;

	while (object && object != usher && object_at(find_in(object, name)) != object)
		object = object->l_next;
	return object == usher;
}

/*
 * Return whether a search finds the usher's function, but would find nothing without the usher. If so, the last search
 * that is made here has failed, and has left its message for dlerror(). Inlining could cost dlsym() its tail call.
 */
static __attribute__((noinline)) int finds_only_usher(void *library, const char *name, const void *from)
{
	const struct link_map *usher = object_at(finds_only_usher), *caller = object_at(from);

	if (library == RTLD_NEXT ? !next_reaches(usher, caller, name) : object_at(real_dlsym(library, name)) != usher)
		return 0;
	/* For a library, RTLD_DEFAULT also covers what dlopen() has loaded along with that library. */
	if (library == RTLD_DEFAULT && caller && *caller->l_name)
		return !find_real(name, from) && !real_dlsym(RTLD_NEXT, name);
	return !real_dlsym(RTLD_NEXT, name);
}

/*
 * A program that asks a library for MPI_Init by name, as ctypes and Julia do, would pass a preloaded function by. And a
 * program that asks whether it has MPI or UCX at all must not find the usher's functions.
 */
void *dlsym(void *library, const char *name)
{
	void *replacement = replacement_of(name);

	if ((replacement || begins_with(name, UCX_PREFIX)) &&
	    finds_only_usher(library, name, __builtin_return_address(0)))
		return NULL;
	if (replacement && library != RTLD_NEXT) {
		void *real = find_real(name, NULL);

		if (real && real_dlsym(library, name) == real)
			return replacement;
	}
	/* This must stay a tail call, because the real dlsym() takes RTLD_NEXT's place from its return address. */
	return real_dlsym(library, name);
}
