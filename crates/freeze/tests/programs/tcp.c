/* Connections that are full, half closed and closed keep their bytes, options and addresses. */
#include "inet.h"

int main(void) {
    int listener = listen_at(address("127.0.0.1", 0)), on = 1;
    Address server = name_of(listener);
    int near = connect_to(server), far = accept(listener, NULL, NULL);
    int half = connect_to(server), other_half = accept(listener, NULL, NULL);
    int widowed = connect_to(server), late = accept(listener, NULL, NULL);
    Address client = name_of(near);
    setsockopt(near, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    long there = flood(near), back = flood(far);
    put(half, "over"), shutdown(half, SHUT_WR), put(late, "last"), close(late);
    snapshot();
    CHECK(same(name_of(near), client) && same(peer_of(far), client) && same(peer_of(near), server));
    CHECK(getsockopt(near, IPPROTO_TCP, TCP_NODELAY, &on, &(socklen_t){sizeof on}) == 0 && on);
    shutdown(near, SHUT_WR), shutdown(far, SHUT_WR), put(other_half, "out");
    CHECK(drain(far) == there && drain(near) == back);
    CHECK(gives(other_half, "over") && gives(other_half, "") && gives(half, "out"));
    CHECK(gives(widowed, "last") && gives(widowed, ""));
    CHECK(same(name_of(listener), server) && connect_to(server) >= 0 && accept(listener, NULL, NULL) >= 0);
}
