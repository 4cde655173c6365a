/* Heat spreading through a plate, by MPI. The program saves itself, so a snapshot holds only its rows.
 *
 *   mpicc -O2 -o heat heat.c $(pkg-config --cflags --libs rankrun)
 *   rankrun -n 4 --checkpoint-dir snaps --checkpoint-mode app --checkpoint-every 1m ./heat [STEPS]
 *
 * Without --checkpoint-mode app it is saved from outside, and only the layer's hooks run.
 */
#include <mpi.h>
#include <rankrun.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS = 64, COLUMNS = 512 };

/* One rank's rows, between a copy of each neighbour's nearest. */
static struct {
    long step;
    double heat[ROWS + 2][COLUMNS];
} state;

static const char *transfer(const char *directory, bool is_saving) {
    char path[4096];
    snprintf(path, sizeof path, "%s/rows", directory);
    FILE *file = fopen(path, is_saving ? "w" : "r");
    if (!file) return "cannot open the file of rows";
    size_t done = is_saving ? fwrite(&state, sizeof state, 1, file) : fread(&state, sizeof state, 1, file);
    return fclose(file) == 0 && done == 1 ? NULL : "the file of rows is not whole";
}

static const char *save(const char *directory, void *unused) {
    (void)unused;
    return transfer(directory, true);
}

/* Hooks may use MPI, since all ranks run theirs at the same safe point. */
static const char *announce(void *rank) {
    long slowest;
    MPI_Allreduce(&state.step, &slowest, 1, MPI_LONG, MPI_MIN, MPI_COMM_WORLD);
    if (*(int *)rank == 0) fprintf(stderr, "saving step %ld\n", slowest);
    return slowest == state.step ? NULL : "the ranks are at different steps";
}

static void must(const char *failure) {
    if (!failure) return;
    fprintf(stderr, "heat: %s\n", failure);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check(rankrun_status status) { must(status ? rankrun_last_error() : NULL); }

static void advance(int above, int below) {
    static double next[ROWS + 2][COLUMNS];
    double(*heat)[COLUMNS] = state.heat;
    MPI_Sendrecv(heat[1], COLUMNS, MPI_DOUBLE, above, 0, heat[ROWS + 1], COLUMNS, MPI_DOUBLE, below, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(heat[ROWS], COLUMNS, MPI_DOUBLE, below, 1, heat[0], COLUMNS, MPI_DOUBLE, above, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int row = 1; row <= ROWS; row++)
        for (int x = 1; x < COLUMNS - 1; x++)
            next[row][x] = (heat[row - 1][x] + heat[row + 1][x] + heat[row][x - 1] + heat[row][x + 1]) / 4;
    memcpy(heat[1], next[1], ROWS * sizeof heat[1]);
    state.step++;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    rankrun_job *job;
    rankrun_bytes restored;
    check(rankrun_job_current(&job));
    if (rankrun_job_restored_from(job, &restored) == RANKRUN_OK) {
        must(transfer(restored.data, false));
        free(restored.data);
        if (rank == 0) fprintf(stderr, "going on from step %ld\n", state.step);
    } else {
        state.heat[ROWS / 2][COLUMNS / 2] = 1e6 * (rank + 1);
    }
    check(rankrun_job_on_save(job, save, NULL));
    check(rankrun_job_add_hooks(job, announce, NULL, &rank, NULL));
    /* The hook needs every rank, so none may reach a safe point before all have it. */
    MPI_Barrier(MPI_COMM_WORLD);

    for (long steps = argc > 1 ? atol(argv[1]) : 10000; state.step < steps;) {
        advance(rank > 0 ? rank - 1 : MPI_PROC_NULL, rank < size - 1 ? rank + 1 : MPI_PROC_NULL);
        if (rank == 0 && state.step % 1000 == 0) {
            printf("step %ld\n", state.step);
            fflush(stdout);
        }
        check(rankrun_job_safe_point(job, NULL));
    }

    double hottest;
    MPI_Reduce(&state.heat[ROWS / 2][COLUMNS / 2], &hottest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("hottest %.17g\n", hottest);
    MPI_Finalize();
}
