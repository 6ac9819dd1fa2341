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
		dprintf(STDERR_FILENO, "sojourn: the program calls %s, but has loaded no library that has it.\n", name);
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

static void *replacement_of(const char *name)
{
#define MATCH(function) !strcmp(name, #function) ? (void *)checked_##function :
#define MATCH_BOTH(function) MATCH(function) MATCH(P##function)
	return MATCH_BOTH(MPI_Init) MATCH_BOTH(MPI_Init_thread) MATCH_BOTH(MPI_Session_init) NULL;
}

/*
 * A program that asks a library for MPI_Init by name, as ctypes and Julia do, would pass a preloaded function by. And a
 * program that asks whether it has MPI at all must not find the usher's function.
 */
void *dlsym(void *library, const char *name)
{
	void *replacement = library == RTLD_NEXT ? NULL : replacement_of(name);

	if (replacement) {
		void *real = find_real(name, NULL), *found = real_dlsym(library, name);

		if (real && found == real)
			return replacement;
		if (!real && found == replacement)
			library = RTLD_NEXT;
	}
	/* This must stay a tail call, because the real dlsym() takes RTLD_NEXT's place from its return address. */
	return real_dlsym(library, name);
}
