/* An epoll set keeps its entries and their data, and one that has fired its one shot stays quiet. */
#include "check.h"

#include <sys/epoll.h>

int main(void) {
    int set = epoll_create1(0), idle[2], spent[2];
    struct epoll_event events[2] = {{EPOLLIN, {.u64 = 0x123456789}}, {EPOLLIN | EPOLLONESHOT}};
    CHECK(pipe(idle) == 0 && pipe(spent) == 0);
    epoll_ctl(set, EPOLL_CTL_ADD, idle[0], &events[0]), epoll_ctl(set, EPOLL_CTL_ADD, spent[0], &events[1]);
    put(spent[1], "x");
    CHECK(epoll_wait(set, events, 2, -1) == 1);
    snapshot();
    CHECK(epoll_wait(set, events, 2, 0) == 0);
    put(idle[1], "x");
    CHECK(epoll_wait(set, events, 2, -1) == 1 && events[0].data.u64 == 0x123456789);
    CHECK(epoll_ctl(set, EPOLL_CTL_DEL, spent[0], NULL) == 0);
}
