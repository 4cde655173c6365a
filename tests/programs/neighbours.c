/* Ranks that share a host pass 64 MiB each around a ring, and read each other's part of a shared window.
 * Each prints "RANK program APPNUM shares with COUNT".
 */
#include <mpi.h>
#include <stdio.h>

static char message[1 << 20];

int main(int argc, char **argv) {
    int rank, near_rank, near_size, unit, *program, found, *mine, *theirs;
    MPI_Comm near;
    MPI_Win window;
    MPI_Aint bytes;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &found);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &near);
    MPI_Comm_rank(near, &near_rank);
    MPI_Comm_size(near, &near_size);
    int next = (near_rank + 1) % near_size, previous = (near_rank + near_size - 1) % near_size;

    for (int i = 0; i < 64; i++)
        MPI_Sendrecv_replace(message, sizeof message, MPI_CHAR, next, 0, previous, 0, near, MPI_STATUS_IGNORE);

    MPI_Win_allocate_shared(sizeof *mine, sizeof *mine, MPI_INFO_NULL, near, &mine, &window);
    *mine = 100 + near_rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, next, &bytes, &unit, &theirs);
    if (*theirs != 100 + next) MPI_Abort(MPI_COMM_WORLD, 9);
    MPI_Win_free(&window);

    printf("%d program %d shares with %d\n", rank, found ? *program : -1, near_size);
    MPI_Finalize();
    return 0;
}
