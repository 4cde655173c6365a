/* A deterministic job that leaves messages unreceived, probed, claimed and cancelled for as long as it can.
 *
 *   matching STEPS
 *
 * In each step every rank sends a burst of 0 B to 512 KiB to all others, and then receives in one of six ways. Each
 * message says who sent it and which it is, so one that is lost, doubled, cut or out of order aborts the job. Every
 * 16th step has a message of 9 MiB, more than soft-RoCE takes at once.
 * Prints "started" once, "step N" every 100 steps and "digest X" at the end.
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BURST = 4, LONGEST = 9 << 17, NEVER_SENT = 999 };
static int rank, size, step;
static uint64_t digest;

#define REQUIRE(it) \
    if (!(it)) fprintf(stderr, "rank %d, step %d: not %s\n", rank, step, #it), MPI_Abort(MPI_COMM_WORLD, 3)

static int words(int source, int tag) {
    if (step % 16 == 5 + step / 16 % 6 && source == 0 && tag == 1) return LONGEST;
    return (1 << (step + 5 * tag + 3 * source) % 17) - 1;
}

static uint64_t word(int source, int tag, int index) { return (step * 31 + source * 7 + tag + 1ull) * (index + 0x9e3779b97f4a7c15u); }

/* `next` counts the messages of each source, whose tags rise, where they must come in order. */
static void check(uint64_t *message, MPI_Status *status, int *next) {
    int count, source = status->MPI_SOURCE, tag = status->MPI_TAG;
    MPI_Get_count(status, MPI_UINT64_T, &count);
    REQUIRE(count == words(source, tag));
    REQUIRE(!next || tag == next[source]++);
    for (int i = 0; i < count; i++) {
        REQUIRE(message[i] == word(source, tag, i));
        digest += message[i];
    }
    free(message);
}

static uint64_t *room(MPI_Status *probed, int *count) {
    *count = LONGEST;
    if (probed) MPI_Get_count(probed, MPI_UINT64_T, count);
    return malloc(*count * 8 + 1);
}

int main(int argc, char **argv) {
    int steps = argc > 1 ? atoi(argv[1]) : 100;
    /* Open MPI then holds a lock while it acknowledges a synchronous send, and cannot poll meanwhile. */
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm world = MPI_COMM_WORLD;
    if (rank == 0) puts("started"), fflush(stdout);

    for (step = 1; step <= steps; step++) {
        int all = (size - 1) * BURST, next[size], count, flag, way = step % 6;
        uint64_t *sent[all], *posted[all], *message, nothing;
        MPI_Request sends[all], receives[all], hopeless;
        MPI_Message claims[all];
        MPI_Status status, probed[all];
        for (int i = 0; i < size; i++) next[i] = 0;

        MPI_Irecv(&nothing, 1, MPI_UINT64_T, (rank + 1) % size, NEVER_SENT, world, &hopeless);
        for (int i = 0; way == 0 && i < all; i++) {
            posted[i] = room(NULL, &count);
            MPI_Irecv(posted[i], count, MPI_UINT64_T, MPI_ANY_SOURCE, MPI_ANY_TAG, world, &receives[i]);
        }
        usleep(200 * rank);
        for (int i = 0; i < all; i++) {
            int tag = i % BURST, to = (rank + 1 + i / BURST) % size;
            sent[i] = malloc(words(rank, tag) * 8 + 1);
            for (int j = 0; j < words(rank, tag); j++) sent[i][j] = word(rank, tag, j);
            (tag == 2 ? MPI_Issend : MPI_Isend)(sent[i], words(rank, tag), MPI_UINT64_T, to, tag, world, &sends[i]);
        }
        usleep(500);

        for (int i = 0; way == 1 && i < all; i++) MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, world, &claims[i], &probed[i]);
        if (way == 1) usleep(1000);
        for (int i = 0; i < all; i++) {
            int source = (rank + 1 + i / BURST) % size;
            if (way == 0) {
                MPI_Wait(&receives[i], &status);
                message = posted[i];
            } else if (way == 1) {
                message = room(&probed[i], &count);
                MPI_Mrecv(message, count, MPI_UINT64_T, &claims[i], &status);
            } else if (way == 2) {
                do MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, world, &flag, &status);
                while (!flag);
                message = room(&status, &count);
                MPI_Recv(message, count, MPI_UINT64_T, status.MPI_SOURCE, status.MPI_TAG, world, &status);
            } else {
                int tag = way == 3 ? BURST - 1 - i % BURST : MPI_ANY_TAG;
                message = room(NULL, &count);
                MPI_Recv(message, count, MPI_UINT64_T, way == 4 ? MPI_ANY_SOURCE : source, tag, world, &status);
            }
            check(message, &status, way == 3 ? NULL : next);
        }

        MPI_Cancel(&hopeless);
        MPI_Wait(&hopeless, &status);
        MPI_Test_cancelled(&status, &flag);
        REQUIRE(flag);
        MPI_Waitall(all, sends, probed);
        for (int i = 0; i < all; i++) free(sent[i]);
        MPI_Barrier(world);
        if (rank == 0 && step % 100 == 0) printf("step %d\n", step), fflush(stdout);
    }

    MPI_Reduce(rank ? &digest : MPI_IN_PLACE, &digest, 1, MPI_UINT64_T, MPI_SUM, 0, world);
    if (rank == 0) printf("digest %016" PRIx64 "\n", digest);
    return MPI_Finalize();
}
