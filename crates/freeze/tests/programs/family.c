/* Children keep their pids and groups, a dead one its status, and an orphan comes along. */
#include "check.h"

int main(void) {
    int go[2], answer[2];
    CHECK(pipe(go) == 0 && pipe(answer) == 0);
    pid_t self = getpid(), dead = fork();
    if (!dead) {
        if (!fork()) CHECK(gives(go[0], "x")), put(answer[1], "orphan");
        return 7;
    }
    pid_t living = fork();
    if (!living) for (;;) pause();
    setpgid(living, living);
    CHECK(waitid(P_PID, dead, &(siginfo_t){0}, WEXITED | WNOWAIT) == 0);
    snapshot();
    put(go[1], "x");
    CHECK(getpid() == self && getpgrp() == self && exit_status(dead) == 7 && gives(answer[0], "orphan"));
    CHECK(kill(-living, SIGKILL) == 0 && wait(NULL) == living);
}
