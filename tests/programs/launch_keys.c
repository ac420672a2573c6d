/* Prints the initial error handler and the kinds of memory that the launcher asked for. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    char kinds[MPI_MAX_INFO_VAL] = "";
    int length = sizeof kinds, found;
    MPI_Errhandler handler;
    MPI_Info info;

    MPI_Init(&argc, &argv);
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    MPI_Comm_get_info(MPI_COMM_WORLD, &info);
    MPI_Info_get_string(info, "mpi_memory_alloc_kinds", &length, kinds, &found);
    printf("errors %s; kinds %s\n", handler == MPI_ERRORS_RETURN ? "return" : "are fatal", kinds);
    MPI_Info_free(&info);
    MPI_Finalize();
    return 0;
}
