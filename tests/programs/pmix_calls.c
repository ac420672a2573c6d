/* A PMIx client that tries one kind of call. The first argument chooses:
 *
 *   fence    the odd ranks exchange keys in fences of their own
 *   timeout  rank 0 enters a fence alone, with a time-out; with a second argument, a group too
 *   event    rank 0 raises an event, and the others wait for it
 *   resolve  rank 0 spawns a child, and prints the hosts of the child's world
 *   early    rank 0 puts a key and leaves; the others wait for a file "go", fetch it and fence
 *   query    the last rank asks for the process sets and the namespaces
 */
#include <pmix.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static pmix_proc_t self, world;
static uint32_t size;
static sem_t heard;
static bool yes = true;

static pmix_proc_t peer(uint32_t rank)
{
    pmix_proc_t proc = self;
    proc.rank = rank;
    return proc;
}

static void fence(void)
{
    pmix_proc_t odd[64];
    pmix_info_t collect = {0}, cached = {0};
    pmix_value_t own = {.type = PMIX_UINT32, .data.uint32 = self.rank}, *value;
    uint32_t sum = 0;
    PMIx_Info_load(&collect, PMIX_COLLECT_DATA, &yes, PMIX_BOOL);
    PMIx_Info_load(&cached, PMIX_IMMEDIATE, &yes, PMIX_BOOL);
    for (uint32_t i = 0; i < size / 2; i++)
        odd[i] = peer(2 * i + 1);
    for (char key[] = "a"; *key <= 'c'; ++*key) {
        PMIx_Put(PMIX_GLOBAL, key, &own);
        PMIx_Commit();
        PMIx_Fence(odd, size / 2, &collect, 1);
        for (uint32_t i = 0; i < size / 2; i++)
            if (PMIx_Get(&odd[i], key, &cached, 1, &value) == PMIX_SUCCESS)
                sum += value->data.uint32;
    }
    printf("%u has the sum %u\n", self.rank, sum);
}

static void time_out(bool with_group)
{
    pmix_proc_t pair[] = {self, peer(size - 1)};
    pmix_info_t limit = {0}, *results = NULL;
    size_t count = 0;
    int second = 1;
    PMIx_Info_load(&limit, PMIX_TIMEOUT, &second, PMIX_INT);
    printf("world %d\n", PMIx_Fence(&world, 1, &limit, 1));
    if (with_group)
        printf("group %d\n", PMIx_Group_construct("pair", pair, 2, &limit, 1, &results, &count));
}

static void hear(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t *infos, size_t count,
                 pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *context)
{
    for (size_t i = 0; i < count; i++)
        if (!strcmp(infos[i].key, "word"))
            printf("%u heard %s from %u\n", self.rank, infos[i].value.data.string, source->rank);
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, context);
    sem_post(&heard);
}

static void event(void)
{
    static pmix_info_t word;
    pmix_status_t code = PMIX_EXTERNAL_ERR_BASE - 1;
    if (self.rank != 0)
        PMIx_Register_event_handler(&code, 1, NULL, 0, hear, NULL, NULL);
    PMIx_Fence(&world, 1, NULL, 0);
    if (self.rank == 0) {
        PMIx_Info_load(&word, "word", "hello", PMIX_STRING);
        PMIx_Notify_event(code, &self, PMIX_RANGE_NAMESPACE, &word, 1, NULL, NULL);
    } else {
        sem_wait(&heard);
    }
}

static void resolve(char *program)
{
    char *args[] = {program, "child", NULL}, *hosts = NULL;
    pmix_app_t app = {.cmd = program, .argv = args, .maxprocs = 1};
    pmix_proc_t child = {.rank = 0};
    PMIx_Spawn(NULL, 0, &app, 1, child.nspace);
    PMIx_Resolve_nodes(child.nspace, &hosts);
    printf("the child is on %s\n", hosts ? hosts : "no host");
    PMIx_Fence((pmix_proc_t[]){self, child}, 2, NULL, 0);
}

/* Keeps the child's world open until its parent has looked. */
static void meet_parent(void)
{
    pmix_value_t *parent;
    PMIx_Get(&self, PMIX_PARENT_ID, NULL, 0, &parent);
    PMIx_Fence((pmix_proc_t[]){*parent->data.proc, self}, 2, NULL, 0);
}

static int leave_early(void)
{
    pmix_value_t own = {.type = PMIX_UINT32, .data.uint32 = 7};
    PMIx_Put(PMIX_GLOBAL, "left", &own);
    PMIx_Commit();
    return PMIx_Finalize(NULL, 0);
}

static void fetch_late(void)
{
    pmix_proc_t first = peer(0);
    pmix_value_t *value;
    while (access("go", F_OK))
        usleep(10000);
    if (PMIx_Get(&first, "left", NULL, 0, &value) == PMIX_SUCCESS)
        printf("%u got %u\n", self.rank, value->data.uint32);
    PMIx_Fence(&world, 1, NULL, 0);
}

static void ask(char *key, const char *set)
{
    char *keys[] = {key, NULL};
    pmix_info_t name = {0}, *results;
    pmix_query_t query = {keys, &name, 1};
    size_t count;
    PMIx_Info_load(&name, PMIX_PSET_NAME, set, PMIX_STRING);
    printf("%s", key);
    if (PMIx_Query_info(&query, 1, &results, &count) != PMIX_SUCCESS)
        printf(" missing");
    else if (results->value.type == PMIX_SIZE)
        printf(" %zu", results->value.data.size);
    else if (results->value.type == PMIX_STRING)
        printf(" %s", strcmp(results->value.data.string, self.nspace) ? results->value.data.string : "own");
    else
        for (size_t i = 0; i < results->value.data.darray->size; i++)
            printf(" %u", ((pmix_proc_t *)results->value.data.darray->array)[i].rank);
    puts("");
}

int main(int argc, char **argv)
{
    pmix_value_t *value;
    sem_init(&heard, 0, 0);
    if (PMIx_Init(&self, NULL, 0) != PMIX_SUCCESS)
        return 1;
    world = peer(PMIX_RANK_WILDCARD);
    PMIx_Get(&world, PMIX_JOB_SIZE, NULL, 0, &value);
    size = value->data.uint32;
    if (!strcmp(argv[1], "fence") && self.rank % 2)
        fence();
    if (!strcmp(argv[1], "timeout") && self.rank == 0)
        time_out(argc > 2);
    if (!strcmp(argv[1], "event"))
        event();
    if (!strcmp(argv[1], "resolve") && self.rank == 0)
        resolve(argv[0]);
    if (!strcmp(argv[1], "early") && self.rank == 0)
        return leave_early();
    if (!strcmp(argv[1], "early"))
        fetch_late();
    if (!strcmp(argv[1], "child"))
        meet_parent();
    if (!strcmp(argv[1], "query") && self.rank == size - 1) {
        ask(PMIX_QUERY_NUM_PSETS, "");
        ask(PMIX_QUERY_PSET_NAMES, "");
        ask(PMIX_QUERY_PSET_MEMBERSHIP, "sea");
        ask(PMIX_QUERY_PSET_MEMBERSHIP, "land");
        ask(PMIX_QUERY_NAMESPACES, "");
    }
    return PMIx_Fence(&world, 1, NULL, 0) || PMIx_Finalize(NULL, 0);
}
