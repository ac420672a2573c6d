/* Sends 8 MiB from rank 0 to every other rank, and checks what arrives. */
#include <mpi.h>

static char data[8 << 20];

int main(int argc, char **argv)
{
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    data[sizeof data - 1] = rank == 0;
    MPI_Bcast(data, sizeof data, MPI_CHAR, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    return !data[sizeof data - 1];
}
