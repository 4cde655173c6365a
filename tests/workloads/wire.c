/* Times messages between ranks 0 and 1, and prints the median in microseconds.
 *
 *   wire latency     half a round trip of 8 B
 *   wire bandwidth   one message of 1 MiB, of 16 that are in flight together
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, WINDOW = 16, TRIPS = 50, MOST_ROUNDS = 400 };

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    int rank, is_latency = argc > 1 && !strcmp(argv[1], "latency"), rounds = is_latency ? MOST_ROUNDS : 80;
    MPI_Init(&argc, &argv);
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Comm_rank(world, &rank);
    char *bytes = memset(malloc(WINDOW * MIB), 1, WINDOW * MIB);
    static double took[MOST_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        MPI_Request requests[WINDOW];
        MPI_Status statuses[WINDOW];
        double start = MPI_Wtime();
        for (int i = 0; !is_latency && i < WINDOW; i++) {
            if (rank == 0) MPI_Isend(bytes + i * MIB, MIB, MPI_CHAR, 1, 1, world, &requests[i]);
            if (rank == 1) MPI_Irecv(bytes + i * MIB, MIB, MPI_CHAR, 0, 1, world, &requests[i]);
        }
        if (!is_latency) MPI_Waitall(WINDOW, requests, statuses);
        for (int trip = 0; trip < (is_latency ? TRIPS : 1); trip++) {
            if (rank == 0) MPI_Send(bytes, 8, MPI_CHAR, 1, 0, world);
            MPI_Recv(bytes, 8, MPI_CHAR, !rank, 0, world, statuses);
            if (rank == 1) MPI_Send(bytes, 8, MPI_CHAR, 0, 0, world);
        }
        took[round] = (MPI_Wtime() - start) * 1e6 / (is_latency ? 2 * TRIPS : WINDOW);
    }
    qsort(took, rounds, sizeof *took, ascending);
    if (rank == 0) printf("%.4f\n", took[rounds / 2]);
    return MPI_Finalize();
}
