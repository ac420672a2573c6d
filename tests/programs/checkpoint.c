/* An iteration that resumes from its checkpoint: checkpoint STEPS
 *
 * Each step depends on every rank and on all steps before it, so the result shows any step that
 * was lost or done twice. A rank holds a lock for as long as it lives, which shows two attempts
 * that overlap. The result is held back until there is a file `finish`. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

struct state {
    unsigned long step, value;
};

static void save(const struct state *state) {
    FILE *file = fopen("checkpoint.new", "w");
    if (!file || fwrite(state, sizeof *state, 1, file) != 1 || fclose(file) ||
        rename("checkpoint.new", "checkpoint"))
        MPI_Abort(MPI_COMM_WORLD, 3);
}

int main(int argc, char **argv) {
    char lock[32];
    snprintf(lock, sizeof lock, "lock.%s", getenv("PMI_RANK"));
    if (flock(open(lock, O_CREAT | O_RDWR | O_CLOEXEC, 0600), LOCK_EX | LOCK_NB))
        puts("overlap");

    int rank;
    struct state state = {0, 1};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    FILE *file = fopen("checkpoint", "r");
    if (file && fread(&state, sizeof state, 1, file) != 1)
        MPI_Abort(MPI_COMM_WORLD, 4);

    while (state.step < strtoul(argv[1], NULL, 10)) {
        unsigned long own = (state.value * 31 + state.step) * (rank + 1) % 1000003;
        MPI_Allreduce(&own, &state.value, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (++state.step % 5 == 0 && rank == 0)
            save(&state);
        usleep(10000);
    }
    while (access("finish", F_OK))
        usleep(10000);
    if (rank == 0)
        printf("result %lu\n", state.value);
    return MPI_Finalize();
}
