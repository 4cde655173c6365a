/* A PMIx client that asks for one kind of thing, and prints "RANK ANSWER".
 *
 *   pmix halves    even and odd ranks fence apart, at once, and get a value from within their half
 *   pmix fetch     rank 0 gets the last rank's value with no fence; that commits once the file "go" exists
 *   pmix timeout   the same for a value that never comes, with a limit of one second
 *   pmix hosts     each host and its ranks, which is what MPICH asks for when it is built for PMIx
 *   pmix map       the same as one string, which MPICH 4.2 asks for instead
 *   pmix allocate  asks for more hosts
 */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MUST(call) ((call) == PMIX_SUCCESS ? 0 : (fputs(#call " failed\n", stderr), exit(1), 0))

static pmix_proc_t me;

static void share(void) {
    pmix_value_t value = {.type = PMIX_UINT32, .data.uint32 = 100 + me.rank};
    MUST(PMIx_Put(PMIX_GLOBAL, "number", &value));
    MUST(PMIx_Commit());
}

static void show(unsigned rank, pmix_info_t *option) {
    pmix_proc_t peer;
    pmix_value_t *got;
    PMIX_LOAD_PROCID(&peer, me.nspace, rank);
    pmix_status_t status = PMIx_Get(&peer, "number", option, option != NULL, &got);
    if (status == PMIX_SUCCESS) printf("%u %u\n", me.rank, got->data.uint32);
    else printf("%u %s\n", me.rank, PMIx_Error_string(status));
}

static void halves(unsigned size) {
    pmix_proc_t half[size];
    pmix_info_t collect;
    size_t count = 0;
    bool yes = true;
    for (unsigned rank = me.rank % 2; rank < size; rank += 2, count++)
        PMIX_LOAD_PROCID(&half[count], me.nspace, rank);
    PMIX_INFO_LOAD(&collect, PMIX_COLLECT_DATA, &yes, PMIX_BOOL);
    share();
    MUST(PMIx_Fence(half, count, &collect, 1));
    for (int round = 0; round < 20; round++) MUST(PMIx_Fence(half, count, &collect, round % 2));
    show((me.rank + 2) % size, NULL);
}

static void hosts(void) {
    char *names;
    pmix_proc_t first;
    pmix_value_t *place;
    PMIX_LOAD_PROCID(&first, me.nspace, 0);
    if (PMIx_Get(&first, PMIX_FABRIC_COORDINATES, NULL, 0, &place) == PMIX_SUCCESS) exit(1);
    MUST(PMIx_Resolve_nodes(me.nspace, &names));
    printf("%u", me.rank);
    for (char *name = strtok(names, ","); name; name = strtok(NULL, ",")) {
        pmix_proc_t *peers;
        size_t count;
        MUST(PMIx_Resolve_peers(name, me.nspace, &peers, &count));
        printf(" %s", name);
        for (size_t i = 0; i < count; i++) printf(":%u", peers[i].rank);
    }
    puts("");
}

static void map(void) {
    pmix_proc_t job;
    pmix_value_t *got;
    PMIX_LOAD_PROCID(&job, me.nspace, PMIX_RANK_WILDCARD);
    MUST(PMIx_Get(&job, PMIX_ANL_MAP, NULL, 0, &got));
    printf("%u %s\n", me.rank, got->data.string);
}

int main(int argc, char **argv) {
    unsigned size = atoi(getenv("RANKRUN_SIZE"));
    pmix_info_t limit, *results;
    size_t count;
    int second = 1;
    MUST(PMIx_Init(&me, NULL, 0));
    PMIX_INFO_LOAD(&limit, PMIX_TIMEOUT, &second, PMIX_INT);

    if (!strcmp(argv[1], "halves")) halves(size);
    if (!strcmp(argv[1], "hosts")) hosts();
    if (!strcmp(argv[1], "map")) map();
    if (!strcmp(argv[1], "fetch") && me.rank == 0) puts("asking"), fflush(stdout), show(size - 1, NULL);
    if (!strcmp(argv[1], "fetch") && me.rank == size - 1) {
        while (access("go", F_OK)) usleep(20000);
        share();
    }
    if (!strcmp(argv[1], "timeout") && me.rank == 0) show(size - 1, &limit);
    if (!strcmp(argv[1], "allocate"))
        printf("%u %s\n", me.rank,
               PMIx_Error_string(PMIx_Allocation_request(PMIX_ALLOC_NEW, &limit, 1, &results, &count)));

    MUST(PMIx_Fence(NULL, 0, NULL, 0));
    MUST(PMIx_Finalize(NULL, 0));
    return 0;
}
