/* System V segments keep their ids: one that is marked for removal, and one that was never attached. */
#include "check.h"

#include <sys/shm.h>

int main(void) {
    struct shmid_ds status;
    int id = shmget(IPC_PRIVATE, 10000, 0600);
    char *first = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    first[9999] = 9;
    int unused = shmget(IPC_PRIVATE, 4096, 0600);
    snapshot();
    CHECK(shmat(unused, NULL, 0) != (void *)-1 && shmctl(unused, IPC_RMID, NULL) == 0);
    char *second = shmat(id, NULL, 0);
    first[0] = 1;
    CHECK(second != (char *)-1 && second[0] == 1 && second[9999] == 9);
    CHECK(shmctl(id, IPC_STAT, &status) == 0 && status.shm_segsz == 10000 && status.shm_perm.mode & SHM_DEST);
}
