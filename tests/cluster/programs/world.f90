! Each rank prints its place. Fortran's bindings reach the MPI library under other names than C does.
program world
    use mpi_f08
    integer :: rank, ranks

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    print '(i0, " of ", i0)', rank, ranks
    call MPI_Finalize()
end program
