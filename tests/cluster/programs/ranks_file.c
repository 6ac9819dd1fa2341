/* ranks_file GATE: in each step every rank appends a line to one file, and adds to its own number in another. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int rank, is_open = 0, steps = 0, log, sums;
	long sum;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0644);
	sums = open("sums", O_RDWR | O_CREAT, 0644);
	while (!is_open) {
		dprintf(log, "%d %d\n", rank, ++steps);
		sum = 0;
		if (pread(sums, &sum, sizeof(sum), rank * sizeof(sum)) < 0)
			return 1;
		sum += steps;
		if (pwrite(sums, &sum, sizeof(sum), rank * sizeof(sum)) != sizeof(sum))
			return 1;
		if (!rank) {
			dprintf(1, "%d\n", steps);
			is_open = !access(argv[1], F_OK);
		}
		usleep(50000);
		MPI_Bcast(&is_open, 1, MPI_INT, 0, MPI_COMM_WORLD);
	}
	return MPI_Finalize();
}
