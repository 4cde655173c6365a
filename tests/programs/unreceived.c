/* Rank 0 sends more than 4 GiB in one message, which rank 1 receives only once there is a file named `go`. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = (1 << 29) + 1 };

int main(int argc, char **argv) {
    int rank, is_done = 0;
    MPI_Request request;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double *numbers = calloc(COUNT, sizeof *numbers);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        numbers[COUNT - 1] = 42;
        MPI_Isend(numbers, COUNT, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, &request);
        puts("sent");
        fflush(stdout);
    }
    while (access("go", F_OK)) usleep(10000);
    if (rank == 1) MPI_Irecv(numbers, COUNT, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, &request);
    while (!is_done) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    if (rank == 1) printf("received %g\n", numbers[COUNT - 1]);
    return MPI_Finalize();
}
