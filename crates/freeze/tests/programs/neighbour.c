/* neighbour OWN_IP PEER_IP ROUNDS: one of two ranks, which open a new connection after each snapshot. */
#include "inet.h"

#include <net/if.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

enum { PORT = 7000 };
static Address own, peer;

/* Sends back the address that each connection seems to come from. */
static void *reflect(void *listener) {
    for (;;) {
        Address from;
        int fd = accept(*(int *)listener, (struct sockaddr *)&from, &(socklen_t){sizeof from});
        CHECK(fd >= 0 && same(from, peer_of(fd)) && same(name_of(fd), own));
        CHECK(write(fd, &from, sizeof from) == sizeof from);
    }
}

/* As MPI libraries do: from a remembered address or from none, and watched before it is connected. */
static void call(int bound) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), set = epoll_create1(0);
    Address seen, source = {AF_INET, 0, own.sin_addr};
    struct epoll_event event = {EPOLLIN};
    epoll_ctl(set, EPOLL_CTL_ADD, fd, &event);
    CHECK(!bound || bind(fd, (struct sockaddr *)&source, sizeof source) == 0);
    CHECK(connect(fd, (struct sockaddr *)&peer, sizeof peer) == 0 || errno == EINPROGRESS);
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && read(fd, &seen, sizeof seen) == sizeof seen);
    CHECK(same(seen, name_of(fd)) && seen.sin_addr.s_addr == own.sin_addr.s_addr && same(peer_of(fd), peer));
}

/* As Open MPI finds its address. The loopback interface comes first. */
static void list_interfaces(int fd) {
    struct ifreq all[4];
    struct ifconf list = {sizeof all, {.ifcu_req = all}};
    Address *shown = (Address *)&all[1].ifr_addr;
    CHECK(ioctl(fd, SIOCGIFCONF, &list) == 0 && list.ifc_len == 2 * sizeof *all);
    CHECK(shown->sin_addr.s_addr == own.sin_addr.s_addr);
    shown->sin_addr.s_addr = 0;
    CHECK(ioctl(fd, SIOCGIFADDR, &all[1]) == 0 && shown->sin_addr.s_addr == own.sin_addr.s_addr);
}

int main(int count, char **arguments) {
    pthread_t thread;
    own = address(arguments[1], PORT), peer = address(arguments[2], PORT);
    int listener = listen_at(own);
    snapshot();
    int out = connect_to(peer), in = accept(listener, NULL, NULL);
    pthread_create(&thread, NULL, reflect, &listener);
    long sent = flood(out), announced;
    CHECK(write(in, &sent, sizeof sent) == sizeof sent);
    shutdown(out, SHUT_WR);
    for (int rounds = atoi(arguments[3]); rounds; rounds--) {
        snapshot();
        call(0), call(1), list_interfaces(listener);
        CHECK(connect_to(address(arguments[2], PORT + 1)) == -1 && errno == ECONNREFUSED);
    }
    snapshot();
    CHECK(read(out, &announced, sizeof announced) == sizeof announced && drain(in) == announced);
}
