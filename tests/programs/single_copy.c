/* Rank 1 sends rank 0 a message large enough for a library to copy it straight from the sender's
 * memory, which takes the permission to trace the sender. Rank 0 prints whether it arrived whole. */
#include <mpi.h>
#include <stdio.h>

#define COUNT (1 << 18)
static int message[COUNT];

int main(int argc, char **argv)
{
    int rank, wrong = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1) {
        for (int i = 0; i < COUNT; i++)
            message[i] = i;
        MPI_Send(message, COUNT, MPI_INT, 0, 0, MPI_COMM_WORLD);
    } else if (rank == 0) {
        MPI_Recv(message, COUNT, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++)
            wrong += message[i] != i;
        puts(wrong ? "damaged" : "whole");
    }
    return MPI_Finalize();
}
