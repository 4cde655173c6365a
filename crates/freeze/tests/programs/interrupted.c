/* Threads that are blocked in system calls do not notice: none of the calls fails. */
#include "check.h"

#include <sys/epoll.h>

static const long calls[] = {SYS_epoll_wait, SYS_poll, SYS_clock_nanosleep};
static volatile pid_t ids[3];
static int wake[2];

static void *block(void *which) {
    int set = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    epoll_ctl(set, EPOLL_CTL_ADD, wake[0], &event);
    ids[(long)which] = gettid();
    switch (calls[(long)which]) {
    case SYS_epoll_wait: CHECK(epoll_wait(set, &event, 1, 9000000) == 1); break;
    case SYS_poll: CHECK(poll(&(struct pollfd){wake[0], POLLIN}, 1, 9000000) == 1); break;
    default: sleep(9000), CHECK(!"the sleep ended early");
    }
    return NULL;
}

int main(void) {
    pthread_t threads[3];
    CHECK(pipe(wake) == 0);
    for (long n = 0; n < 3; n++)
        pthread_create(&threads[n], NULL, block, (void *)n), await_call(&ids[n], calls[n]);
    snapshot();
    await_call(&ids[0], SYS_epoll_wait);
    put(wake[1], "x");
    for (int n = 0; n < 2; n++) pthread_join(threads[n], NULL);
}
