/* An MPI job in which one rank misbehaves while the others go on needing it.
 *
 *   quit HOW RANK [CODE]
 *
 *   early   exits with CODE before MPI_Init
 *   exit    exits with CODE, without MPI_Finalize
 *   abort   calls MPI_Abort with CODE
 *   raise   raises signal CODE
 *   hang    stays in stuck_here() for ever
 *
 * Every rank prints "up" once it has exchanged messages.
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((noinline)) void stuck_here(void) {
    puts("stuck"), fflush(stdout);
    for (;;) pause();
}

int main(int argc, char **argv) {
    const char *how = argv[1];
    int chosen = atoi(getenv("RANKRUN_RANK")) == atoi(argv[2]), code = argc > 3 ? atoi(argv[3]) : 0;
    if (chosen && !strcmp(how, "early")) return code;
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD);
    puts("up"), fflush(stdout);
    MPI_Barrier(MPI_COMM_WORLD);
    if (chosen) {
        if (!strcmp(how, "hang")) stuck_here();
        fputs("the mesh is tangled\n", stderr);
        if (!strcmp(how, "abort")) MPI_Abort(MPI_COMM_WORLD, code);
        if (!strcmp(how, "raise")) signal(code, SIG_DFL), raise(code);
        exit(code);
    }
    for (;; usleep(1000)) MPI_Barrier(MPI_COMM_WORLD);
}
