/* Each kind of wait runs out, not early and with its own result, however often it is interrupted. */
#include "check.h"

#include <linux/futex.h>
#include <sys/epoll.h>
#include <termios.h>

enum { MILLISECONDS = 400, KINDS = 9 };

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static int raw_terminal(void) {
    struct termios modes;
    int master = posix_openpt(O_RDWR | O_NOCTTY), slave;
    CHECK(unlockpt(master) == 0 && (slave = open(ptsname(master), O_RDWR | O_NOCTTY)) >= 0);
    CHECK(tcgetattr(slave, &modes) == 0);
    cfmakeraw(&modes), modes.c_cc[VMIN] = 0, modes.c_cc[VTIME] = MILLISECONDS / 100;
    CHECK(tcsetattr(slave, TCSANOW, &modes) == 0);
    return slave;
}

static void *await(void *kind) {
    struct timespec limit = {0, MILLISECONDS * 1000000};
    sigset_t none = {0};
    int ends[2], word = 0;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, MILLISECONDS * 1000}, 16) == 0);
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0, MILLISECONDS * 1000}, 16) == 0);
    static char much[4 << 20];
    long began = now(), moved;
    switch ((long)kind) {
    case 0: CHECK(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, MILLISECONDS) == 0); break;
    case 1: CHECK(sigtimedwait(&none, NULL, &limit) == -1 && errno == EAGAIN); break;
    case 2: CHECK(read(ends[0], &word, 1) == -1 && errno == EAGAIN); break;
    case 3: CHECK(poll(&(struct pollfd){ends[0], POLLIN}, 1, MILLISECONDS) == 0); break;
    case 4: CHECK(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &limit) == -1 && errno == ETIMEDOUT); break;
    case 5: CHECK((moved = write(ends[0], much, sizeof much)) > 0 && moved < (long)sizeof much); break;
    case 6: put(ends[1], "ha"), CHECK(recv(ends[0], &word, 4, MSG_WAITALL) == 2); break;
    case 7: CHECK(read(raw_terminal(), &word, 1) == 0); break;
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
