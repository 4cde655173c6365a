/* A System V segment that is marked for removal can still be attached by its old id. */
#include "check.h"

#include <sys/shm.h>

int main(void) {
    struct shmid_ds status;
    int id = shmget(IPC_PRIVATE, 10000, 0600);
    char *first = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    first[9999] = 9;
    snapshot();
    char *second = shmat(id, NULL, 0);
    first[0] = 1;
    CHECK(second != (char *)-1 && second[0] == 1 && second[9999] == 9);
    CHECK(shmctl(id, IPC_STAT, &status) == 0 && status.shm_segsz == 10000 && status.shm_perm.mode & SHM_DEST);
}
