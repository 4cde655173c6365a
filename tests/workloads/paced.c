/* Linked with another workload, keeps that from ending early: while the file "slow" exists, rank 1 comes a second late
 * to each MPI_Waitall and MPI_Barrier. The others' messages are then waiting for it. */
#include <mpi.h>
#include <unistd.h>

static void pace(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1 && access("slow", F_OK) == 0) sleep(1);
}

int MPI_Waitall(int count, MPI_Request requests[], MPI_Status statuses[]) {
    pace();
    return PMPI_Waitall(count, requests, statuses);
}

int MPI_Barrier(MPI_Comm comm) {
    pace();
    return PMPI_Barrier(comm);
}
