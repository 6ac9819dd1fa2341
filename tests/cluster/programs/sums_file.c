/*
 * sums_file CONTROL: in each round, every rank writes a line of its own into the file `sums`, with MPI-IO.
 *
 * Rank 0 adds a line to CONTROL.rounds after each round, and ends the job once CONTROL.stop exists.
 */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#define LINE 24

int main(int argc, char **argv)
{
	int rank, size, stop = 0;
	char line[LINE + 1], path[4096];
	MPI_File file;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
	MPI_File_open(MPI_COMM_WORLD, "sums", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
	for (int round = 0; !stop; round++) {
		int mine = round * (rank + 1), sum;

		MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		snprintf(line, sizeof line, "%7d %7d %7d\n", round, rank, sum);
		MPI_File_write_at(file, (round * size + rank) * LINE, line, LINE, MPI_CHAR, MPI_STATUS_IGNORE);
		usleep(200000);
		if (!rank) {
			snprintf(path, sizeof path, "%s.rounds", argv[1]);
			FILE *rounds = fopen(path, "a");

			fputs("\n", rounds);
			fclose(rounds);
			snprintf(path, sizeof path, "%s.stop", argv[1]);
			stop = !access(path, F_OK);
		}
		MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
	}
	MPI_File_close(&file);
	MPI_Finalize();
}
