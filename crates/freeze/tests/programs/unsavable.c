/* unsavable WHAT: holds something that cannot be saved. */
#include "check.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/inotify.h>
#include <sys/prctl.h>

int main(int count, char **arguments) {
    struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    if (!strcmp(arguments[1], "inotify")) CHECK(inotify_init() == 3);
    if (!strcmp(arguments[1], "netlink")) CHECK(socket(AF_NETLINK, SOCK_RAW, 0) == 3);
    if (!strcmp(arguments[1], "seccomp")) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}) == 0);
    }
    /* The parent sleeps where only a fatal signal wakes it, like a thread on a file system that hangs. */
    if (!strcmp(arguments[1], "vfork")) return vfork() ? 0 : (snapshot(), _exit(0), 0);
    snapshot();
}
