/* Batches of messages, a splice, and reads that wait for several bytes are whole, although each was halfway. */
#include "inet.h"

enum { SEND_STREAM, SEND_PACKETS, RECEIVE_PACKETS, SPLICE, LOW_WATER, PEEK, KINDS };
enum { SIZE = 1 << 20, COUNT = 16, PIECE = SIZE / COUNT };
static const long calls[] = {SYS_sendmmsg, SYS_sendmmsg, SYS_recvmmsg, SYS_splice, SYS_read, SYS_recvfrom};
static volatile pid_t ids[KINDS];
static int ends[KINDS][2], source[2];
static char data[SIZE], got[SIZE];

static void *transfer(void *which) {
    long n = (long)which, own = ends[n][1];
    char text[3][8];
    struct iovec pieces[COUNT];
    struct mmsghdr batch[COUNT] = {0};
    for (int at = 0; at < COUNT; at++) {
        pieces[at] = n == RECEIVE_PACKETS ? (struct iovec){text[at % 3], 8} : (struct iovec){data + at * PIECE, PIECE};
        batch[at].msg_hdr = (struct msghdr){.msg_iov = &pieces[at], .msg_iovlen = 1};
    }
    ids[n] = gettid();
    switch (n) {
    case SEND_STREAM:
    case SEND_PACKETS:
        CHECK(sendmmsg(own, batch, COUNT, 0) == COUNT);
        for (int at = 0; at < COUNT; at++) CHECK(batch[at].msg_len == PIECE);
        break;
    case RECEIVE_PACKETS:
        CHECK(recvmmsg(own, batch, 3, 0, NULL) == 3 && batch[2].msg_len == 5 && !memcmp(text[2], "three", 5));
        CHECK(recv(own, text, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
        break;
    case SPLICE: CHECK(splice(source[0], NULL, own, NULL, 2 * SIZE, 0) == SIZE); break;
    case LOW_WATER: CHECK(read(own, text, sizeof text) == 4 && !memcmp(text, "half", 4)); break;
    case PEEK: CHECK(recv(own, text, 4, MSG_PEEK | MSG_WAITALL) == 4 && gives(own, "half")); break;
    }
    return NULL;
}

static void expect_data(int fd) {
    for (ssize_t done = 0, more; done < SIZE; done += more) CHECK((more = read(fd, got + done, SIZE - done)) > 0);
    CHECK(!memcmp(got, data, SIZE));
}

int main(void) {
    pthread_t threads[KINDS];
    for (int at = 0; at < SIZE; at++) data[at] = at % 251;
    for (int n = 0; n < PEEK; n++)
        CHECK(socketpair(AF_UNIX, n == SEND_PACKETS || n == RECEIVE_PACKETS ? SOCK_SEQPACKET : SOCK_STREAM, 0, ends[n]) == 0);
    int listener = listen_at(address("127.0.0.1", 0));
    ends[PEEK][0] = connect_to(name_of(listener)), ends[PEEK][1] = accept(listener, NULL, NULL);
    /* With a small buffer, the stream's sender waits in the middle of a message. */
    CHECK(setsockopt(ends[SEND_STREAM][1], SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int)) == 0);
    CHECK(setsockopt(ends[LOW_WATER][1], SOL_SOCKET, SO_RCVLOWAT, &(int){4}, sizeof(int)) == 0);
    CHECK(pipe(source) == 0 && fcntl(source[1], F_SETPIPE_SZ, SIZE) == SIZE && write(source[1], data, SIZE) == SIZE);
    put(ends[RECEIVE_PACKETS][0], "one"), put(ends[LOW_WATER][0], "ha"), put(ends[PEEK][0], "ha");
    for (long n = 0; n < KINDS; n++)
        pthread_create(&threads[n], NULL, transfer, (void *)n), await_call(&ids[n], calls[n]);
    snapshot();
    put(ends[RECEIVE_PACKETS][0], "two"), put(ends[RECEIVE_PACKETS][0], "three");
    put(ends[LOW_WATER][0], "lf"), put(ends[PEEK][0], "lf");
    expect_data(ends[SEND_STREAM][0]), expect_data(ends[SEND_PACKETS][0]), expect_data(ends[SPLICE][0]);
    for (int n = 0; n < KINDS; n++) pthread_join(threads[n], NULL);
}
