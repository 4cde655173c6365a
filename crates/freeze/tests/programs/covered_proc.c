/* Where a mount covers part of /proc, it stays covered, and processes are still found by their pids. */
#include "check.h"

static int open_of(pid_t process, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    return open(path, O_RDONLY);
}

static int opened[2], threads;

static void *open_own_name(void *unused) {
    pthread_setname_np(pthread_self(), "second");
    threads = open("/proc/thread-self/comm", O_RDONLY);
    put(opened[1], "y"), pause();
    return unused;
}

/* A child that holds "shared" as descriptor 50, and has made a socket call. */
static pid_t start_peer(void) {
    int ready[2];
    CHECK(pipe(ready) == 0);
    pid_t peer = fork();
    if (!peer) {
        put(dup2(memfd_create("peer", 0), 50), "shared");
        CHECK(listen(socket(AF_INET, SOCK_STREAM, 0), 1) == 0);
        put(ready[1], "y");
        for (;;) pause();
    }
    CHECK(gives(ready[0], "y"));
    close(ready[0]), close(ready[1]);
    return peer;
}

int main(void) {
    pid_t old = start_peer();
    int own = open("/proc/self/comm", O_RDONLY), peers = open_of(old, "comm");
    int mask = open("/proc/sys/kernel/random/boot_id", O_RDONLY), all = open("/proc", O_RDONLY);
    CHECK(pipe(opened) == 0);
    CHECK(pthread_create(&(pthread_t){0}, NULL, open_own_name, NULL) == 0 && gives(opened[0], "y"));
    CHECK(chdir("/proc/thread-self") == 0);
    snapshot();
    CHECK(gives(own, "covered_proc\n") && gives(peers, "covered_proc\n") && gives(threads, "second\n"));
    CHECK(gives(mask, "mask\n") && gives(openat(all, "sys/kernel/random/boot_id", O_RDONLY), "mask\n"));
    CHECK(gives(open("comm", O_RDONLY), "covered_proc\n") && open("/proc/meminfo", O_RDONLY) >= 0);
    CHECK(gives(open_of(getpid(), "comm"), "covered_proc\n") && gives(open_of(old, "fd/50"), "shared"));
    CHECK(gives(open_of(start_peer(), "fd/50"), "shared"));
}
