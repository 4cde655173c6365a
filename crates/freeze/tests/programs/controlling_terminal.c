/* A session keeps its controlling terminal and its foreground group, and /dev/tty may be open. */
#include "check.h"

int main(void) {
    int master = posix_openpt(O_RDWR | O_NOCTTY), ready[2], go[2];
    CHECK(unlockpt(master) == 0 && pipe(ready) == 0 && pipe(go) == 0);
    pid_t leader = fork();
    if (!leader) {
        CHECK(setsid() > 0 && open(ptsname(master), O_RDWR) >= 0);
        pid_t child = fork();
        if (child) _exit(exit_status(child));
        int held = open("/dev/tty", O_RDWR);
        signal(SIGTTOU, SIG_IGN);
        CHECK(setpgid(0, 0) == 0 && tcsetpgrp(held, getpid()) == 0);
        put(ready[1], "x");
        CHECK(gives(go[0], "x") && tcgetpgrp(held) == getpid());
        put(open("/dev/tty", O_WRONLY), "hello");
        CHECK(gives(go[0], "x"));
        _exit(0);
    }
    CHECK(gives(ready[0], "x"));
    snapshot();
    put(go[1], "x");
    CHECK(gives(master, "hello"));
    put(go[1], "x");
    CHECK(exit_status(leader) == 0);
}
