/* Times round trips of 8 bytes over one blocking TCP connection, between ranks 0 and 1.
 *
 * They meet at MASTER_ADDR and MASTER_PORT. Rank 0 prints the median in microseconds.
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 2000 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
    struct sockaddr_in place = {AF_INET, htons(atoi(getenv("MASTER_PORT"))), {inet_addr(getenv("MASTER_ADDR"))}};
    int rank = atoi(getenv("RANK")), peer = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    if (rank == 0) {
        if (bind(peer, (struct sockaddr *)&place, sizeof place) || listen(peer, 1)) return 1;
        peer = accept(peer, NULL, NULL);
    }
    while (rank == 1 && connect(peer, (struct sockaddr *)&place, sizeof place)) usleep(1000);
    setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);

    static double took[ROUNDS];
    char bytes[8] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        double start = microseconds();
        if (rank == 0 && write(peer, bytes, 8) != 8) return 1;
        if (recv(peer, bytes, 8, MSG_WAITALL) != 8) return 1;
        if (rank == 1 && write(peer, bytes, 8) != 8) return 1;
        took[round] = microseconds() - start;
    }
    qsort(took, ROUNDS, sizeof *took, ascending);
    if (rank == 0) printf("%.2f\n", took[ROUNDS / 2]);
    return 0;
}
