/* Prints the same line as placement.c, with Slurm's libpmi2 and no MPI. The ranks swap host names
 * through the store, and the first on each host hands the others a node attribute. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(holds) \
    if (!(holds)) \
    fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)

int main(void)
{
    char job[256], host[256], key[PMI2_MAX_KEYLEN], mine[512], value[PMI2_MAX_VALLEN];
    int spawned, size, rank, appnum, length, found, local_rank = 0, local_size = 0;

    CHECK(PMI2_Init(&spawned, &size, &rank, &appnum) == PMI2_SUCCESS);
    CHECK(PMI2_Job_GetId(job, sizeof job) == PMI2_SUCCESS);
    CHECK(gethostname(host, sizeof host) == 0);
    snprintf(mine, sizeof mine, "host=%s; with a separator", host);
    snprintf(key, sizeof key, "host-%d", rank);
    CHECK(PMI2_KVS_Put(key, mine) == PMI2_SUCCESS);
    CHECK(PMI2_KVS_Fence() == PMI2_SUCCESS);

    for (int other = 0; other < size; other++) {
        snprintf(key, sizeof key, "host-%d", other);
        CHECK(PMI2_KVS_Get(job, other, key, value, sizeof value, &length) == PMI2_SUCCESS);
        if (strcmp(value, mine) == 0) {
            local_size++;
            local_rank += other < rank;
        }
    }

    if (local_rank == 0)
        CHECK(PMI2_Info_PutNodeAttr("name", host) == PMI2_SUCCESS);
    CHECK(PMI2_Info_GetNodeAttr("name", value, sizeof value, &found, 1) == PMI2_SUCCESS);
    CHECK(found && strcmp(value, host) == 0);

    printf("%d %d %s %d %d %d\n", rank, size, host, local_rank, local_size, appnum);
    CHECK(PMI2_Finalize() == PMI2_SUCCESS);
    return 0;
}
