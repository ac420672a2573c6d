/* A job in which the last rank is late. `straggler barrier` leaves the others in MPI_Barrier for
 * ever; `straggler finalize` leaves them in MPI_Finalize for three seconds, and is healthy. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

__attribute__((noinline)) void odd_one_out(void) {
    for (;;) pause();
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    puts("up");
    fflush(stdout);
    if (strcmp(argv[1], "barrier") == 0) {
        if (rank == size - 1) odd_one_out();
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (rank == size - 1) {
        sleep(3);
    }
    return MPI_Finalize();
}
