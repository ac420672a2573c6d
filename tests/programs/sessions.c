/* An MPI session, in which the odd ranks make a communicator without the others. They print the
 * sum of their world ranks. */
#include <mpi.h>
#include <stdio.h>

int main(void)
{
    MPI_Session session;
    MPI_Group world, group;
    MPI_Comm comm;
    int rank, size, member, sum;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
    MPI_Group_size(world, &size);
    int odd[1][3] = {{1, size - 1, 2}};
    MPI_Group_range_incl(world, 1, odd, &group);
    MPI_Group_rank(group, &member);
    if (member != MPI_UNDEFINED) {
        MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
        printf("%d has the sum %d\n", rank, sum);
        MPI_Comm_free(&comm);
    }
    MPI_Group_free(&group);
    MPI_Group_free(&world);
    return MPI_Session_finalize(&session);
}
