/* Checks that MPI works across the job, and prints what the library believes about placement:
 * "RANK SIZE HOST LOCAL_RANK LOCAL_SIZE APPNUM". A wrong process mapping shows in the local figures.
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    char host[MPI_MAX_PROCESSOR_NAME];
    int rank, size, local_rank, local_size, length, left, *appnum, found;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &found);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local_rank);
    MPI_Comm_size(node, &local_size);
    MPI_Comm_free(&node);

    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &left, 1, MPI_INT,
                 (rank + size - 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (left != (rank + size - 1) % size)
        MPI_Abort(MPI_COMM_WORLD, 3);

    printf("%d %d %s %d %d %d\n", rank, size, host, local_rank, local_size, found ? *appnum : -1);
    MPI_Finalize();
    return 0;
}
