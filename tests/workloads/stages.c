/* A tiny deterministic MPI job that waits to be saved, and checks its clocks whenever it goes on.
 *
 *   stages COUNT plain|vdso|monotonic|files
 *
 * At the end of each stage it prints "stage N DIGEST", and waits until the file "go-N" exists. With "vdso", rank 0 waits
 * below signal handlers that return into the vDSO, while a second thread of the last rank reads the clock without pause.
 * "monotonic" is the same, with handlers for the precise monotonic clock alone.
 * With "files", rank 0 holds a lock and two deleted files in $STAGES_FILES, or else in the working directory.
 * Each rank answers SIGUSR2 with "rank N is warned" on stderr.
 *
 * Build it with -I crates/freeze/tests/programs -lm.
 */
#define MAX_STEPS 40
#include "in_vdso.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <inttypes.h>
#include <math.h>
#include <mpi.h>
#include <sys/file.h>
#include <sys/vfs.h>

enum { WORDS = 4096 };

static int rank, size, stage;
static uint64_t digest;

/* The C library chooses the code of `memmove`, `strlen` and `exp` by the CPU, and MPI that of its reductions. */
static void compute(void) {
    static uint64_t mine[WORDS], sum[WORDS];
    char text[64];
    for (int index = 0; index < WORDS; index++) {
        sprintf(text, "%.6f", exp((index + rank + stage) / 1000.0));
        mine[index] = digest * 31 + strlen(text) * strtod(text, NULL) * 1000;
    }
    MPI_Allreduce(mine, sum, WORDS, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    memmove(sum + stage, sum, (WORDS - stage) * sizeof *sum);
    for (int index = 0; index < WORDS; index++) digest = (digest ^ sum[index]) * 0x100000001b3u;
}

/* Rests with no call of the vDSO, where a snapshot of format 1 could not be restarted. */
static void await_go(void) {
    char name[32];
    sprintf(name, "go-%d", stage);
    if (rank == 0) dprintf(1, "stage %d %016" PRIx64 "\n", stage, digest);
    while (access(name, F_OK)) poll(NULL, 0, 200);
}

/* Opens a file in `directory` that holds its own name. */
static int create(int directory, const char *name) {
    int file = openat(directory, name, O_RDWR | O_CREAT, 0644);
    put(file, name);
    return file;
}

/* The first call takes the files, and later ones check them. */
static void hold_files(void) {
    static int directory, deleted;
    static char *mapped;
    if (!mapped) {
        directory = open(getenv("STAGES_FILES") ?: ".", O_DIRECTORY);
        CHECK(flock(create(directory, "locked"), LOCK_EX) == 0);
        deleted = create(directory, "deleted");
        int file = create(directory, "mapped");
        mapped = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
        CHECK(!close(file) && !unlinkat(directory, "deleted", 0) && !unlinkat(directory, "mapped", 0));
    }
    struct statfs its, directorys;
    CHECK(!fstatfs(deleted, &its) && !fstatfs(directory, &directorys) && its.f_type == directorys.f_type);
    CHECK(lseek(deleted, 0, SEEK_SET) == 0 && gives(deleted, "deleted") && !strcmp(mapped, "mapped"));
    int rival = openat(directory, "locked", O_RDWR);
    CHECK(flock(rival, LOCK_EX | LOCK_NB) == -1 && errno == EWOULDBLOCK && !close(rival));
}

/* A guest has one slow CPU. */
static void *spin_gently(void *kind) {
    CHECK(nice(10) != -1);
    return spin(kind);
}

static void on_warning(int number) {
    char line[] = "rank 0 is warned\n";
    line[5] += rank;
    CHECK(number == SIGUSR2 && write(2, line, sizeof line - 1) > 0);
}

int main(int count, char **arguments) {
    int level, stages = atoi(arguments[1]);
    int kinds = !strcmp(arguments[2], "vdso") ? READINGS : !strcmp(arguments[2], "monotonic");
    MPI_Init_thread(&count, &arguments, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    signal(SIGUSR2, on_warning);
    /* The vDSO keeps its key for `getrandom` in such memory, which Linux 6.1 lacks. */
    mmap(NULL, 4096, PROT_READ | PROT_WRITE, 8 /* MAP_DROPPABLE */ | MAP_ANONYMOUS, -1, 0);
    int has_files = rank == 0 && !strcmp(arguments[2], "files");
    if (has_files) hold_files();
    for (stage = 1; stage <= stages; stage++) {
        pthread_t spinner;
        int spins = kinds && rank == size - 1;
        compute();
        spinning = 1;
        if (spins) CHECK(!pthread_create(&spinner, NULL, spin_gently, (void *)PRECISE));
        MPI_Barrier(MPI_COMM_WORLD);
        if (kinds && rank == 0) inside_readings(kinds, await_go);
        else await_go();
        spinning = 0;
        if (spins) pthread_join(spinner, NULL);
        check_clocks();
        if (has_files) hold_files();
    }
    /* These walk the dynamic linker's list of libraries, which has the vDSO in it. */
    void *frames[4];
    CHECK(dlopen("libresolv.so.2", RTLD_NOW) && backtrace(frames, 4) > 1);
    compute();
    if (rank == 0) dprintf(1, "digest %016" PRIx64 "\n", digest);
    MPI_Finalize();
}
