/* A blocking write, a gathering send and a receive with MSG_WAITALL are whole, although each was halfway. */
#include "check.h"

#include <sys/uio.h>

enum { SIZE = 3 << 20 };
static const long calls[] = {SYS_write, SYS_sendmsg, SYS_recvfrom};
static volatile pid_t ids[3];
static int ends[3][2];
static char data[SIZE], got[SIZE];

static void *transfer(void *which) {
    long n = (long)which;
    char word[4];
    struct iovec pieces[] = {{data, 10}, {data + 10, SIZE / 2}, {data + 10 + SIZE / 2, SIZE / 2 - 10}};
    ids[n] = gettid();
    if (n == 0) CHECK(write(ends[n][1], data, SIZE) == SIZE);
    if (n == 1) CHECK(sendmsg(ends[n][1], &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 3}, 0) == SIZE);
    if (n == 2) CHECK(recv(ends[n][1], word, 4, MSG_WAITALL) == 4 && !memcmp(word, "half", 4));
    return NULL;
}

int main(void) {
    pthread_t threads[3];
    for (int at = 0; at < SIZE; at++) data[at] = at % 251;
    CHECK(pipe(ends[0]) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, ends[1]) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends[2]) == 0);
    put(ends[2][0], "ha");
    for (long n = 0; n < 3; n++)
        pthread_create(&threads[n], NULL, transfer, (void *)n), await_call(&ids[n], calls[n]);
    snapshot();
    /* A signal that is ignored does not end a call either. */
    pthread_kill(threads[0], SIGWINCH);
    put(ends[2][0], "lf");
    for (int n = 0; n < 2; n++) {
        for (ssize_t done = 0, more; done < SIZE; done += more) CHECK((more = read(ends[n][0], got + done, SIZE - done)) > 0);
        CHECK(!memcmp(got, data, SIZE));
    }
    for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
}
