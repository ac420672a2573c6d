/* One end of a connection between two launches. The arguments are steps, taken in turn:
 *
 *   publish, unpublish  rank 0 opens a port and publishes it as "ocean", or withdraws the name
 *   write, read         rank 0 opens a port and writes it to the file "port", or reads it there
 *   lookup              rank 0 looks the name up once, and a failure is fatal
 *   poll                rank 0 looks the name up until it is there
 *   probe               rank 0 prints whether the name is there
 *   alone               from here on, only rank 0 takes part
 *   accept, connect     the two ends; "meet" then prints how many ranks both have
 *   disconnect, crash   part from the other end; or the last rank kills itself
 *   survive             prints whether a barrier with the other end reports an error
 *   touch=F, await=F    rank 0 makes the file, or all wait for it
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char port[MPI_MAX_PORT_NAME];

static void set_handler(MPI_Errhandler handler)
{
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
}

static int is_published(void)
{
    set_handler(MPI_ERRORS_RETURN);
    int found = MPI_Lookup_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS;
    set_handler(MPI_ERRORS_ARE_FATAL);
    return found;
}

static void await(const char *file)
{
    while (access(file, F_OK))
        usleep(10000);
}

static void root_step(const char *step)
{
    FILE *file;
    if (!strcmp(step, "publish")) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Publish_name("ocean", MPI_INFO_NULL, port);
    } else if (!strcmp(step, "unpublish")) {
        MPI_Unpublish_name("ocean", MPI_INFO_NULL, port);
    } else if (!strcmp(step, "write")) {
        MPI_Open_port(MPI_INFO_NULL, port);
        fputs(port, file = fopen("port.draft", "w"));
        fclose(file);
        rename("port.draft", "port");
    } else if (!strcmp(step, "read")) {
        await("port");
        if (!fgets(port, sizeof port, file = fopen("port", "r")))
            MPI_Abort(MPI_COMM_WORLD, 99);
        fclose(file);
    } else if (!strcmp(step, "lookup")) {
        MPI_Lookup_name("ocean", MPI_INFO_NULL, port);
    } else if (!strcmp(step, "poll")) {
        while (!is_published())
            usleep(50000);
    } else if (!strcmp(step, "probe")) {
        puts(is_published() ? "found" : "not found");
    } else if (!strncmp(step, "touch=", 6)) {
        fclose(fopen(step + 6, "w"));
    }
}

/* Every rank of one end talks to every rank of the other. */
static void meet(MPI_Comm other, int is_client, int rank)
{
    MPI_Comm both;
    int count = 0, size, ones[64], received[64];
    MPI_Intercomm_merge(other, is_client, &both);
    MPI_Comm_size(both, &size);
    for (int i = 0; i < size; i++)
        ones[i] = 1;
    MPI_Alltoall(ones, 1, MPI_INT, received, 1, MPI_INT, both);
    for (int i = 0; i < size; i++)
        count += received[i];
    MPI_Comm_free(&both);
    if (rank == 0)
        printf("%s met %d\n", is_client ? "client" : "server", count);
}

int main(int argc, char **argv)
{
    MPI_Comm own = MPI_COMM_WORLD, other;
    int rank, size, is_client = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(own, &rank);
    MPI_Comm_size(own, &size);
    for (char **step = argv + 1; *step; step++) {
        if (!strcmp(*step, "alone")) {
            if (rank > 0)
                break;
            own = MPI_COMM_SELF;
        } else if (!strcmp(*step, "accept")) {
            MPI_Comm_accept(port, MPI_INFO_NULL, 0, own, &other);
        } else if (!strcmp(*step, "connect")) {
            MPI_Comm_connect(port, MPI_INFO_NULL, 0, own, &other);
            is_client = 1;
        } else if (!strcmp(*step, "meet")) {
            meet(other, is_client, rank);
        } else if (!strcmp(*step, "disconnect")) {
            MPI_Comm_disconnect(&other);
        } else if (!strcmp(*step, "crash") && rank == size - 1) {
            raise(SIGKILL);
        } else if (!strcmp(*step, "survive")) {
            MPI_Comm_set_errhandler(other, MPI_ERRORS_RETURN);
            puts(MPI_Barrier(other) == MPI_SUCCESS ? "no error" : "an error");
        } else if (!strncmp(*step, "await=", 6)) {
            await(*step + 6);
        } else if (rank == 0) {
            root_step(*step);
        }
    }
    return MPI_Finalize();
}
