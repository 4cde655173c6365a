/* Every rank adds to a window of rank 0's, and puts a block into its neighbour's. Rank 0 prints the sum. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 17 };

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long *window, sum = 0;
    MPI_Win win;
    /* MPICH 4.0 misplaces data in a window whose size is no multiple of 16 bytes. */
    MPI_Win_allocate((COUNT + 2) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window, &win);
    window[COUNT] = 0;
    /* Blocks come and go, since libraries that register memory watch the allocator. */
    for (long round = 1; round <= 3; round++) {
        long *block = malloc(COUNT * sizeof(long));
        for (int i = 0; i < COUNT; i++) block[i] = round * (rank + 1);
        MPI_Win_fence(0, win);
        MPI_Put(block, COUNT, MPI_LONG, (rank + 1) % size, 0, COUNT, MPI_LONG, win);
        MPI_Accumulate(block, 1, MPI_LONG, 0, COUNT, 1, MPI_LONG, MPI_SUM, win);
        MPI_Win_fence(0, win);
        if (window[COUNT - 1] != round * ((rank + size - 1) % size + 1)) MPI_Abort(MPI_COMM_WORLD, 1);
        sum = window[COUNT];
        free(block);
    }
    if (rank == 0) printf("sum=%ld\n", sum);
    MPI_Win_free(&win);
    return MPI_Finalize();
}
