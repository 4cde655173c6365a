/* Memory that does not compress and never stops changing, for measuring the time that a snapshot costs a job.
 *
 *   changing MIB STRIDE
 *
 * Rewrites every STRIDEth page of that much memory, over and over. Prints "ready", and then for each SIGUSR1 the
 * time and how many pages it has rewritten.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WORDS = 4096 / sizeof(uint64_t) };

static volatile sig_atomic_t is_asked;

static void ask(int signal) { is_asked = signal; }

static void rewrite(volatile uint64_t *page) {
    static uint64_t state = 1;
    for (int word = 0; word < WORDS; word++) page[word] = state = (state ^ state >> 31) * 0x9e3779b97f4a7c15u + 1;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size_t pages = (size_t)atol(argv[1]) << 8, stride = atol(argv[2]);
    uint64_t *memory = aligned_alloc(4096, pages * 4096);
    for (size_t page = 0; page < pages; page++) rewrite(memory + page * WORDS);
    signal(SIGUSR1, ask);
    puts("ready"), fflush(stdout);
    for (size_t done = 0, page = 0;; done++, page = page + stride < pages ? page + stride : 0) {
        rewrite(memory + page * WORDS);
        if (!is_asked) continue;
        struct timespec now;
        is_asked = 0;
        clock_gettime(CLOCK_MONOTONIC, &now);
        printf("%.6f %zu\n", now.tv_sec + now.tv_nsec / 1e9, done), fflush(stdout);
    }
}
