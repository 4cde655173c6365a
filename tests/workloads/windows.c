/* A deterministic job of one-sided operations, of which none may be lost or done twice.
 *
 *   windows STEPS
 *
 * Each step puts and gets blocks of 8 B to 512 KiB between fences, and then counts with atomics under locks.
 * Prints "started" once, "step N" every 100 steps and "digest X" at the end.
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 1 << 16, SUM = WORDS, TICKETS, SWAPS, END = WORDS + 4 };

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u;
    return (x ^ x >> 29) + 1;
}

int main(int argc, char **argv) {
    int rank, size, steps = argc > 1 ? atoi(argv[1]) : 100;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    uint64_t *window, digest = rank, tickets = 0, one = 1;
    MPI_Win win;
    MPI_Win_allocate(END * 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window, &win);
    for (int i = 0; i < END; i++) window[i] = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) puts("started"), fflush(stdout);

    for (int step = 1; step <= steps; step++) {
        int words = 1 << step % 17, distance = 1 + step % size;
        /* Blocks come and go, since libraries that register memory watch the allocator. */
        uint64_t *block = malloc(words * 8), ticket, expected, found;
        for (int i = 0; i < words; i++) block[i] = mix(digest + i);
        MPI_Win_fence(0, win);
        MPI_Put(block, words, MPI_UINT64_T, (rank + distance) % size, 0, words, MPI_UINT64_T, win);
        MPI_Accumulate(block, 1, MPI_UINT64_T, step % size, SUM, 1, MPI_UINT64_T, MPI_SUM, win);
        MPI_Win_fence(0, win);
        MPI_Get(block, words, MPI_UINT64_T, (rank + 1) % size, 0, words, MPI_UINT64_T, win);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
        for (int i = 0; i < words; i++) digest = mix(digest ^ block[i]);
        free(block);

        /* Who gets which ticket differs between runs, but their sum does not. */
        MPI_Win_lock(MPI_LOCK_SHARED, size - 1, 0, win);
        MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, size - 1, TICKETS, MPI_SUM, win);
        MPI_Win_unlock(size - 1, win);
        tickets += ticket;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&expected, 1, MPI_UINT64_T, 0, SWAPS, 1, MPI_UINT64_T, win);
        MPI_Win_flush(0, win);
        uint64_t next = expected + 1;
        MPI_Compare_and_swap(&next, &expected, &found, MPI_UINT64_T, 0, SWAPS, win);
        MPI_Win_unlock(0, win);
        if (found != expected) MPI_Abort(MPI_COMM_WORLD, 3);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0 && step % 100 == 0) printf("step %d\n", step), fflush(stdout);
    }

    MPI_Win_fence(0, win);
    digest += tickets + mix(window[SUM]) + mix(window[TICKETS]) + mix(window[SWAPS]);
    MPI_Reduce(rank ? &digest : MPI_IN_PLACE, &digest, 1, MPI_UINT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("digest %016" PRIx64 "\n", digest);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_free(&win);
    return MPI_Finalize();
}
