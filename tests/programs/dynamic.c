/* MPI's dynamic processes. The first argument chooses:
 *
 *   spawn N [KEY=VALUE...]  start N children with that MPI_Info; the key "run" names their
 *                           program and "as" their mode
 *   multiple                start one child and two more, as two programs
 *   names                   rank 0 publishes a name, and the last rank looks it up
 *   connect                 the same with a real port, to which the last rank connects
 *
 * Children have a mode too: "child", "parent" (spawns a child of its own) or "abort".
 * Every child prints its place, its second argument, and how many ranks answered it.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Counts the ranks on both sides by talking to them, and parts from the other side. */
static int meet(MPI_Comm *other, int second)
{
    MPI_Comm both;
    int one = 1, count;
    MPI_Intercomm_merge(*other, second, &both);
    MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, both);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(other);
    return count;
}

static void spawn(char *program, int count, int pairs, char **pair)
{
    char *args[] = {"child", "two words", NULL};
    MPI_Comm children;
    MPI_Info info;
    MPI_Info_create(&info);
    for (int i = 0; i < pairs; i++) {
        char *key = strtok(pair[i], "="), *value = strtok(NULL, "");
        if (!strcmp(key, "run"))
            program = value;
        else if (!strcmp(key, "as"))
            args[0] = value;
        else
            MPI_Info_set(info, key, value);
    }
    MPI_Comm_spawn(program, args, count, info, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    meet(&children, 0);
}

static void spawn_multiple(char *program)
{
    char *programs[] = {program, program};
    char *first[] = {"child", "first", NULL}, *second[] = {"child", "second", NULL};
    char **args[] = {first, second};
    int counts[] = {1, 2};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm children;
    MPI_Comm_spawn_multiple(2, programs, args, counts, infos, 0, MPI_COMM_WORLD, &children,
                            MPI_ERRCODES_IGNORE);
    meet(&children, 0);
}

static void look_for(const char *when)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    int found = MPI_Lookup_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS;
    printf("%s: %s\n", when, found ? "found" : "not found");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
}

static void names(int rank, int size, int connect)
{
    char port[MPI_MAX_PORT_NAME] = "a-port", found[MPI_MAX_PORT_NAME] = "";
    MPI_Comm other;
    if (rank == 0) {
        look_for("before");
        if (connect)
            MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Publish_name("ocean", MPI_INFO_NULL, port);
    }
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (rank == size - 1) {
        MPI_Lookup_name("ocean", MPI_INFO_NULL, found);
        printf("between: %s\n", strcmp(port, found) ? "wrong" : "right");
        if (connect) {
            MPI_Comm_connect(found, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
            printf("met %d\n", meet(&other, 1));
        }
    } else if (rank == 0 && connect) {
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
        meet(&other, 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Unpublish_name("ocean", MPI_INFO_NULL, port);
        look_for("after");
    }
}

static void report(MPI_Comm *parent, int rank, int size, const char *argument)
{
    char host[256], directory[4096];
    int *appnum, found;
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &found);
    if (!found || gethostname(host, sizeof host) || !getcwd(directory, sizeof directory))
        MPI_Abort(MPI_COMM_WORLD, 99);
    printf("%d of %d on %s in %s, program %d, %s, met %d\n", rank, size, host,
           strrchr(directory, '/') + 1, *appnum, argument, meet(parent, 1));
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_parent(&parent);

    if (!strcmp(argv[1], "spawn"))
        spawn(argv[0], atoi(argv[2]), argc - 3, argv + 3);
    else if (!strcmp(argv[1], "multiple"))
        spawn_multiple(argv[0]);
    else if (!strcmp(argv[1], "names") || !strcmp(argv[1], "connect"))
        names(rank, size, !strcmp(argv[1], "connect"));
    else if (!strcmp(argv[1], "parent"))
        spawn(argv[0], 1, 0, NULL);
    else if (!strcmp(argv[1], "abort"))
        MPI_Abort(MPI_COMM_WORLD, 7);

    if (parent != MPI_COMM_NULL)
        report(&parent, rank, size, argv[2]);
    return MPI_Finalize();
}
