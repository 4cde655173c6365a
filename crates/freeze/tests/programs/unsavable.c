/* unsavable WHAT: holds something that cannot be saved. */
#include "check.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/inotify.h>
#include <sys/prctl.h>

/* Sends the reading end of a pipe to a socket of its own, and keeps only the writing end. */
static void pass_pipe(void) {
    int ends[2], sockets[2];
    CHECK(pipe(ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &ends[0], sizeof(int));
    struct msghdr message = {
        .msg_iov = &(struct iovec){"x", 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    CHECK(sendmsg(sockets[0], &message, 0) == 1 && close(ends[0]) == 0);
}

int main(int count, char **arguments) {
    struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    if (!strcmp(arguments[1], "inotify")) CHECK(inotify_init() == 3);
    if (!strcmp(arguments[1], "netlink")) CHECK(socket(AF_NETLINK, SOCK_RAW, 0) == 3);
    if (!strcmp(arguments[1], "passing")) pass_pipe();
    if (!strcmp(arguments[1], "seccomp")) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}) == 0);
    }
    /* The parent sleeps where only a fatal signal wakes it, like a thread on a file system that hangs. */
    if (!strcmp(arguments[1], "vfork")) return vfork() ? 0 : (snapshot(), _exit(0), 0);
    snapshot();
}
