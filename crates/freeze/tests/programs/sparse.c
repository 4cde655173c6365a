/* Large areas of shared memory with one page in use each. */
#include "check.h"

#include <sys/shm.h>

int main(void) {
    int id = shmget(IPC_PRIVATE, 300 << 20, 0600);
    char *segment = shmat(id, NULL, 0);
    char *anonymous = mmap(NULL, 300 << 20, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shmctl(id, IPC_RMID, NULL);
    /* Through a child, so that the pages are not in this process's own tables. */
    if (!fork()) return segment[290 << 20] = 1, anonymous[3 << 20] = 2, 0;
    wait(NULL);
    snapshot();
    CHECK(segment[290 << 20] == 1 && anonymous[3 << 20] == 2 && segment[0] == 0);
}
