/* A dual-stack listener is still reached by IPv4, and names its peers in the mapped form. */
#include "inet.h"

int main(void) {
    struct sockaddr_in6 at = {AF_INET6}, from;
    int listener = socket(AF_INET6, SOCK_STREAM, 0);
    if (listener < 0 && errno == EAFNOSUPPORT) return snapshot(), 0;
    setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    CHECK(listen(listener, 4) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&at, &(socklen_t){sizeof at}) == 0);
    Address server = address("127.0.0.1", ntohs(at.sin6_port));
    int clients[2] = {connect_to(server)}, served[2] = {accept(listener, NULL, NULL)};
    snapshot();
    clients[1] = connect_to(server), served[1] = accept(listener, NULL, NULL);
    for (int n = 0; n < 2; n++) {
        CHECK(getpeername(served[n], (struct sockaddr *)&from, &(socklen_t){sizeof from}) == 0);
        CHECK(IN6_IS_ADDR_V4MAPPED(&from.sin6_addr) && from.sin6_port == name_of(clients[n]).sin_port);
    }
}
