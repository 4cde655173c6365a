/* What one_sided.c does, in OpenSHMEM. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 17 };

int main(void) {
    shmem_init();
    int rank = shmem_my_pe(), size = shmem_n_pes();
    long *window = shmem_calloc(COUNT + 1, sizeof(long));
    for (long round = 1; round <= 3; round++) {
        long *block = malloc(COUNT * sizeof(long));
        for (int i = 0; i < COUNT; i++) block[i] = round * (rank + 1);
        shmem_barrier_all();
        shmem_long_put(window, block, COUNT, (rank + 1) % size);
        shmem_long_atomic_add(window + COUNT, block[0], 0);
        shmem_barrier_all();
        if (window[COUNT - 1] != round * ((rank + size - 1) % size + 1)) shmem_global_exit(1);
        free(block);
    }
    if (rank == 0) printf("sum=%ld\n", window[COUNT]);
    fflush(stdout);
    shmem_free(window);
    shmem_finalize();
    return 0;
}
