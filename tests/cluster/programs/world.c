/* world [thread|session]: each rank initializes MPI in that way, and prints its place and the cores that it may use. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

static void report(int rank, int size)
{
	cpu_set_t cores;

	sched_getaffinity(0, sizeof cores, &cores);
	printf("%d of %d on %d cores\n", rank, size, CPU_COUNT(&cores));
	fflush(stdout);
}

/* For a caller that has loaded this program as a library. With optimization, this is a tail call. */
int begin(void)
{
	return MPI_Init(NULL, NULL);
}

int end(void)
{
	int rank, size;

	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	report(rank, size);
	return MPI_Finalize();
}

int main(int argc, char **argv)
{
	int level;

#ifdef MPI_SESSION_NULL
	if (argc > 1 && !strcmp(argv[1], "session")) {
		MPI_Session session;
		MPI_Group group;
		int rank, size;

		MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
		MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
		MPI_Group_rank(group, &rank);
		MPI_Group_size(group, &size);
		report(rank, size);
		MPI_Group_free(&group);
		return MPI_Session_finalize(&session);
	}
#endif
	return (argc > 1 ? MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level) : begin()) || end();
}
