/* A set of semaphores is saved although its first was last used by a process outside the job. */
#include "check.h"

#include <sys/sem.h>

int main(void) {
    int set = semget(IPC_PRIVATE, 2, 0600);
    CHECK(semctl(set, 1, SETVAL, 7) == 0);
    dprintf(1, "%d\n", set);
    snapshot();
    CHECK(semctl(set, 0, GETVAL) == 3 && semctl(set, 1, GETVAL) == 7);
}
