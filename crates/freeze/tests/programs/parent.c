/* A rank and its threads keep their parent's pid, and that parent seems alive. A child has its own parent. */
#include "check.h"

static pid_t parent;

static void *ask(void *unused) {
    CHECK(getppid() == parent);
    return unused;
}

int main(void) {
    pthread_t thread;
    pid_t self = getpid();
    parent = getppid();
    snapshot();
    CHECK(getppid() == parent && kill(parent, 0) == 0);
    CHECK(pthread_create(&thread, NULL, ask, NULL) == 0 && pthread_join(thread, NULL) == 0);
    pid_t child = fork();
    if (!child) _exit(getppid() != self);
    CHECK(exit_status(child) == 0);
}
