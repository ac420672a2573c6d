/* Survives failed ranks with ULFM. The first argument says what the ranks listed after it do:
 *
 *   kill     die of SIGKILL
 *   exit     exit with 3, without finalizing
 *   hold     print "ready" and wait to be killed
 *
 * The others shrink the world until those ranks are out of it, and print how many are left. If
 * REPLACE is set, they then spawn one rank for each.
 */
#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int count(MPI_Comm comm)
{
    int one = 1, sum = 0;
    return MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm) ? -1 : sum;
}

static int count_with(MPI_Comm other, int second)
{
    MPI_Comm both;
    int members;
    MPI_Intercomm_merge(other, second, &both);
    members = count(both);
    /* Otherwise MPI_Finalize looks up the addresses of ranks that may have exited by then. */
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other);
    return members;
}

int main(int argc, char **argv)
{
    MPI_Comm left = MPI_COMM_WORLD, other;
    int rank, size, word;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        char host[64];
        gethostname(host, sizeof host);
        printf("a replacement on %s is one of %d\n", host, count_with(other, 1));
        return MPI_Finalize();
    }
    MPI_Comm_rank(left, &rank);
    MPI_Comm_size(left, &size);
    MPI_Comm_set_errhandler(left, MPI_ERRORS_RETURN);
    MPI_Barrier(left);
    for (int i = 2; i < argc; i++) {
        if (atoi(argv[i]) != rank)
            continue;
        if (!strcmp(argv[1], "exit"))
            _exit(3);
        if (!strcmp(argv[1], "hold")) {
            puts("ready");
            for (;;)
                pause();
        }
        raise(SIGKILL);
    }
    /* Nothing is sent, so only the news of the failure can end these calls. */
    for (int i = 2; i < argc; i++)
        if (MPI_Recv(&word, 1, MPI_INT, atoi(argv[i]), 0, left, MPI_STATUS_IGNORE) == MPI_SUCCESS)
            return 1;
    MPIX_Comm_shrink(MPI_COMM_WORLD, &left);
    printf("%d is one of %d\n", rank, count(left));
    if (getenv("REPLACE")) {
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, argc - 2, MPI_INFO_NULL, 0, left, &other, MPI_ERRCODES_IGNORE);
        if (count_with(other, 0) != size)
            return 2;
    }
    return MPI_Finalize();
}
