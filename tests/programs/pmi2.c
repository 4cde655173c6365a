/* A client of Slurm's libpmi2. Each rank prints "RANK of SIZE got VALUE", with the next rank's value. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) ((call) == PMI2_SUCCESS ? 0 : (fputs(#call " failed\n", stderr), exit(1), 0))

int main(void) {
    int spawned, size, rank, program, length, found;
    char job[256], key[64], value[1024];
    MUST(PMI2_Init(&spawned, &size, &rank, &program));
    MUST(PMI2_Job_GetId(job, sizeof job));
    MUST(PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &found));
    if (!found) return 2;
    sprintf(key, "key-%d", rank);
    sprintf(value, "a;b=%d", rank);
    MUST(PMI2_KVS_Put(key, value));
    MUST(PMI2_KVS_Fence());
    sprintf(key, "key-%d", (rank + 1) % size);
    MUST(PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length));
    printf("%d of %d got %s\n", rank, size, value);
    MUST(PMI2_Finalize());
    return 0;
}
