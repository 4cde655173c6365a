/* Blocking writes, a gathering send, a sendfile and a receive with MSG_WAITALL are whole, although each was halfway. */
#include "check.h"

#include <sys/sendfile.h>
#include <sys/uio.h>

enum { SIZE = 3 << 20, KINDS = 5 };
static const long calls[] = {SYS_write, SYS_sendmsg, SYS_sendfile, SYS_pwritev2, SYS_recvfrom};
static volatile pid_t ids[KINDS];
static int ends[KINDS][2], file;
static char data[SIZE], got[SIZE];

static void *transfer(void *which) {
    long n = (long)which;
    char word[4];
    struct iovec pieces[] = {{data, 10}, {data + 10, SIZE / 2}, {data + 10 + SIZE / 2, SIZE / 2 - 10}};
    ids[n] = gettid();
    if (n == 0) CHECK(write(ends[n][1], data, SIZE) == SIZE);
    if (n == 1) CHECK(sendmsg(ends[n][1], &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 3}, 0) == SIZE);
    if (n == 2) CHECK(sendfile(ends[n][1], file, &(off_t){0}, SIZE) == SIZE);
    if (n == 3) CHECK(pwritev2(ends[n][1], pieces, 3, -1, 0) == SIZE);
    if (n == 4) CHECK(recv(ends[n][1], word, 4, MSG_WAITALL) == 4 && !memcmp(word, "half", 4));
    return NULL;
}

int main(void) {
    pthread_t threads[KINDS];
    for (int at = 0; at < SIZE; at++) data[at] = at % 251;
    CHECK(pipe(ends[0]) == 0 && write(file = memfd_create("data", 0), data, SIZE) == SIZE);
    for (int n = 1; n < KINDS; n++) CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends[n]) == 0);
    put(ends[4][0], "ha");
    for (long n = 0; n < KINDS; n++)
        pthread_create(&threads[n], NULL, transfer, (void *)n), await_call(&ids[n], calls[n]);
    snapshot();
    /* A signal that is ignored does not end a call either. */
    pthread_kill(threads[0], SIGWINCH);
    put(ends[4][0], "lf");
    for (int n = 0; n < KINDS - 1; n++) {
        for (ssize_t done = 0, more; done < SIZE; done += more) CHECK((more = read(ends[n][0], got + done, SIZE - done)) > 0);
        CHECK(!memcmp(got, data, SIZE));
    }
    for (int n = 0; n < KINDS; n++) pthread_join(threads[n], NULL);
}
