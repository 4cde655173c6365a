/* Changes files under a storm of signals whose handlers lack SA_RESTART. No call on a file may fail for that, a lock
 * must end with its descriptor, and a call that really blocks must still be interrupted. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static volatile long signals;

static void count(int signal) {
    (void)signal, signals++;
}

int main(void) {
    char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct itimerval often = {{0, 1500}, {0, 1500}};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count}, NULL);
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = count}, NULL);
    setitimer(ITIMER_REAL, &often, NULL), setitimer(ITIMER_PROF, &often, NULL);
    for (int round = 0; round < 300 || signals < 1000; round++) {
        int file = open("log", O_WRONLY | O_APPEND | O_CREAT, 0644);
        CHECK(file >= 0 && write(file, "x", 1) == 1 && dup2(file, 9) == 9 && close(9) == 0);
        CHECK(ftruncate(file, 0) == 0 && pwrite(file, "x", 1, 0) == 1 && flock(file, LOCK_EX | LOCK_NB) == 0);
        CHECK(close(file) == 0 && flock(file = open("log", O_RDONLY), LOCK_SH | LOCK_NB) == 0);
        CHECK(lseek(file, 0, SEEK_SET) == 0 && close(file) == 0 && chmod("log", 0600) == 0);
        CHECK(mkdir("one", 0755) == 0 && rename("one", "two") == 0 && rmdir("two") == 0);
        CHECK(mprotect(page, 4096, PROT_READ | PROT_WRITE) == 0);
    }
    CHECK(mkfifo("fifo", 0600) == 0 && open("fifo", O_WRONLY) == -1 && errno == EINTR);
    CHECK(pause() == -1 && errno == EINTR);
    puts("unharmed");
}
