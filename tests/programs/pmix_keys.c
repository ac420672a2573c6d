/* A PMIx client that prints the keys that a PMIx host must provide, one "rank key value" a line.
 * With the argument "spawn", rank 1 first starts one more copy, which prints as rank "child". */
#include <pmix.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static pmix_proc_t self, world;
static char who[16] = "child";

static void show(const pmix_proc_t *of, const char *key)
{
    pmix_value_t *value;
    struct stat status;
    printf("%s %s ", who, key);
    if (PMIx_Get(of, key, NULL, 0, &value) != PMIX_SUCCESS)
        puts("missing");
    else if (!strcmp(key, PMIX_PROCDIR))
        puts(stat(value->data.string, &status) ? "absent" : "exists");
    else if (value->type == PMIX_STRING)
        puts(value->data.string);
    else if (value->type == PMIX_BOOL)
        puts(value->data.flag ? "true" : "false");
    else if (value->type == PMIX_PROC)
        printf("%s.%u\n", strcmp(value->data.proc->nspace, self.nspace) ? "other" : "own", value->data.proc->rank);
    else if (value->type == PMIX_DATA_ARRAY)
        printf("%zu items\n", value->data.darray->size);
    else
        printf("%u\n", value->type == PMIX_UINT16 ? value->data.uint16 : value->data.uint32);
}

int main(int argc, char **argv)
{
    const char *of_rank[] = {PMIX_PARENT_ID, PMIX_SPAWNED, PMIX_APP_RANK, PMIX_REINCARNATION,
                             PMIX_PROCDIR, PMIX_PACKAGE_RANK, NULL};
    const char *of_world[] = {PMIX_LOCAL_PROCS, PMIX_NODE_SIZE, PMIX_LOCAL_PEERS, PMIX_LOCALLDR,
                              PMIX_NUM_NODES, PMIX_APP_ARGV, PMIX_WDIR, PMIX_RM_NAME, NULL};
    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS)
        return 1;
    world = self;
    world.rank = PMIX_RANK_WILDCARD;
    if (strcmp(argv[argc - 1], "child"))
        snprintf(who, sizeof who, "%u", self.rank);
    if (!strcmp(argv[argc - 1], "spawn") && self.rank == 1) {
        char *args[] = {argv[0], "child", NULL};
        pmix_app_t app = {.cmd = argv[0], .argv = args, .maxprocs = 1};
        pmix_nspace_t children;
        if (PMIx_Spawn(NULL, 0, &app, 1, children) != PMIX_SUCCESS)
            return 2;
    }
    for (const char **key = of_rank; *key; key++)
        show(&self, *key);
    for (const char **key = of_world; *key; key++)
        show(&world, *key);
    return PMIx_Fence(&world, 1, NULL, 0) || PMIx_Finalize(NULL, 0);
}
