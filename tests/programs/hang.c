/* hang HOW RANK: works for a moment, and then hangs because of that rank, or only seems to.
 *
 *   skip      it leaves out a collective, and goes on to the next
 *   leave     it leaves out the last collective
 *   receive   it and the next rank each wait for the other's message
 *   lock      it sleeps on a lock
 *   stop      it is stopped by a signal
 *   later     as lock, but once a file "stall" exists, which it removes; the job ends if there is a file "end"
 *   serial    it computes for three seconds, while the others wait
 *   compute   all ranks do that
 *   steps     it sleeps in steps of two seconds, with a collective after each
 *   threads   it computes for three seconds in threads that each live briefly
 *   barriers  all ranks make the same call for three seconds, and their stacks do not change
 */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile sig_atomic_t is_over;
static int in, out, steps;

static void end(int signal) { is_over = signal; }

APART static int take_twice(void) { return pthread_mutex_lock(&mutex) + pthread_mutex_lock(&mutex); }

APART static int exchange(int peer) { return 1 + MPI_Recv(&in, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

APART static int sum(void) { return 1 + MPI_Allreduce(&in, &out, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); }

static void *work(void *nothing) {
    for (volatile int count = 0; count < 1000000; count++) continue;
    return nothing;
}

int main(int argc, char **argv) {
    int rank, odd = atoi(argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sum();
    if (rank == 0) puts("started"), fflush(stdout);
    signal(SIGALRM, end);
#define IS(how) (strcmp(argv[1], how) == 0)
    if (IS("serial") || IS("compute") || IS("barriers") || IS("threads")) alarm(3);
    for (pthread_t thread; IS("threads") && rank == odd && !is_over; pthread_join(thread, NULL))
        pthread_create(&thread, NULL, work, NULL);
    for (; IS("steps") && steps < 4; steps++) sleep(rank == odd ? 2 : 0), sum();
    if (IS("compute") || (IS("serial") && rank == odd))
        while (!is_over) continue;
    while (IS("barriers") && !out) in = is_over, sum();
    while (IS("later") && !out) {
        if (rank == odd && unlink("stall") == 0) take_twice();
        in = access("end", F_OK) == 0, sum();
    }
    if (IS("receive") && (rank == odd || rank == odd + 1)) exchange(2 * odd + 1 - rank);
    if (IS("lock") && rank == odd) take_twice();
    if (IS("stop") && rank == odd) raise(SIGSTOP);
    if (!((IS("skip") || IS("leave")) && rank == odd)) sum();
    if (IS("skip")) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank == 0) puts("done");
    return 0;
}
