/* TCP over IPv4, for the programs that need it. */
#include "check.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>

typedef struct sockaddr_in Address;

static inline Address address(const char *ip, int port) {
    return (Address){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(ip)};
}

static inline int same(Address a, Address b) {
    return a.sin_port == b.sin_port && a.sin_addr.s_addr == b.sin_addr.s_addr;
}

static inline Address name_of(int fd) {
    Address name;
    CHECK(getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) == 0);
    return name;
}

static inline Address peer_of(int fd) {
    Address name;
    CHECK(getpeername(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) == 0);
    return name;
}

static inline int listen_at(Address at) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(fd, (struct sockaddr *)&at, sizeof at) == 0 && listen(fd, 16) == 0);
    return fd;
}

/* Returns -1 if that fails. */
static inline int connect_to(Address to) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    return connect(fd, (struct sockaddr *)&to, sizeof to) == 0 ? fd : (close(fd), -1);
}

/* Sends a pattern until the connection takes no more, and returns how many bytes that was. */
static inline long flood(int fd) {
    static unsigned char pattern[251 * 257];
    for (size_t at = 0; at < sizeof pattern; at++) pattern[at] = at % 251;
    long total = 0;
    for (ssize_t sent; total < 1 << 20; total += sent)
        if ((sent = send(fd, pattern + total % 251, 251 * 256, MSG_DONTWAIT)) < 0) break;
    return total;
}

/* Reads that pattern to the end of the stream, and returns its length. */
static inline long drain(int fd) {
    static unsigned char got[1 << 16];
    long total = 0;
    for (ssize_t length; (length = read(fd, got, sizeof got)) > 0;)
        for (ssize_t at = 0; at < length; at++) CHECK(got[at] == total++ % 251);
    return total;
}
