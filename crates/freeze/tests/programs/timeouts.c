/* Each kind of wait runs out, not early and with its own result, however often it is interrupted. */
#include "check.h"

#include <linux/futex.h>
#include <sys/epoll.h>

enum { MILLISECONDS = 400, KINDS = 6 };

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static void *await(void *kind) {
    struct timespec limit = {0, MILLISECONDS * 1000000};
    sigset_t none = {0};
    int ends[2], word = 0;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, MILLISECONDS * 1000}, 16) == 0);
    long began = now();
    switch ((long)kind) {
    case 0: CHECK(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, MILLISECONDS) == 0); break;
    case 1: CHECK(sigtimedwait(&none, NULL, &limit) == -1 && errno == EAGAIN); break;
    case 2: CHECK(read(ends[0], &word, 1) == -1 && errno == EAGAIN); break;
    case 3: CHECK(poll(&(struct pollfd){ends[0], POLLIN}, 1, MILLISECONDS) == 0); break;
    case 4: CHECK(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &limit) == -1 && errno == ETIMEDOUT); break;
    default: CHECK(nanosleep(&limit, NULL) == 0);
    }
    CHECK(now() - began >= MILLISECONDS - 1);
    return NULL;
}

int main(void) {
    pthread_t threads[KINDS];
    for (long kind = 0; kind < KINDS; kind++) pthread_create(&threads[kind], NULL, await, (void *)kind);
    put(1, "ready\n");
    for (int kind = 0; kind < KINDS; kind++) pthread_join(threads[kind], NULL);
    snapshot();
}
