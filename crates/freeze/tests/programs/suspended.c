/* A child that its parent has stopped stays so until it is continued. */
#include "check.h"

int main(void) {
    int status;
    pid_t child = fork();
    if (child == 0) raise(SIGSTOP), _exit(7);
    CHECK(waitid(P_PID, child, &(siginfo_t){0}, WSTOPPED | WNOWAIT) == 0);
    snapshot();
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    CHECK(kill(child, SIGCONT) == 0 && exit_status(child) == 7);
}
