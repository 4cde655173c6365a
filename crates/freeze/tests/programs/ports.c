/* Prints the port of a socket that is bound but not yet listening, which no other socket can then have. */
#include "inet.h"

int main(void) {
    int first = socket(AF_INET, SOCK_STREAM, 0), second = socket(AF_INET, SOCK_STREAM, 0);
    Address at = address("127.0.0.1", 0);
    CHECK(bind(first, (struct sockaddr *)&at, sizeof at) == 0);
    at = name_of(first);
    dprintf(1, "%d\n", ntohs(at.sin_port));
    snapshot();
    CHECK(bind(second, (struct sockaddr *)&at, sizeof at) == -1 && errno == EADDRINUSE);
    CHECK(listen(first, 1) == 0 && connect_to(at) >= 0 && same(name_of(accept(first, NULL, NULL)), at));
    /* A socket that leaves its port to `connect` can still be bound. */
    int late = socket(AF_INET, SOCK_STREAM, 0);
    Address any_port = address("127.0.0.1", 0);
    CHECK(setsockopt(late, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int)) == 0);
    CHECK(bind(late, (struct sockaddr *)&any_port, sizeof any_port) == 0);
    CHECK(connect(late, (struct sockaddr *)&at, sizeof at) == 0 && same(peer_of(accept(first, NULL, NULL)), name_of(late)));
    close(first);
    CHECK(listen(second, 1) == 0 && connect_to(at) == -1 && errno == ECONNREFUSED);
}
