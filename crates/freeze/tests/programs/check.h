/* What every test program does: set something up, call snapshot(), and check that it is still so. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (dprintf(1, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), _exit(1)))

/* Tells the test to go ahead, and waits until it has. */
static inline void snapshot(void) {
    char go;
    CHECK(write(1, "ready\n", 6) == 6 && read(0, &go, 1) == 1);
}

static inline void put(int fd, const char *text) {
    CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text));
}

/* Whether one read gives just this text. The empty text stands for the end of the stream. */
static inline int gives(int fd, const char *text) {
    char got[256];
    return read(fd, got, sizeof got) == (ssize_t)strlen(text) && !memcmp(got, text, strlen(text));
}

static inline int exit_status(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    return WEXITSTATUS(status);
}

/* Waits until a thread is blocked in this system call. */
static inline void await_call(volatile pid_t *thread, long call) {
    for (long now = -1; now != call; sched_yield()) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%d/syscall", *thread);
        FILE *file = fopen(path, "r");
        if (file && fscanf(file, "%ld", &now) != 1) now = -1;
        if (file) fclose(file);
    }
}
