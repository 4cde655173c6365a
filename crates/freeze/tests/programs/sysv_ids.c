/* Segments keep ids that a new namespace would give only after a long and crowded history. */
#include "check.h"
#include <sys/shm.h>

enum { ROUNDS = 4, CROWD = 300, SPACING = 130, KEPT = ROUNDS * (CROWD / SPACING) };

int main(void) {
    int ids[KEPT], kept = 0;
    for (int round = 0; round < ROUNDS; round++) {
        int *crowd[CROWD];
        for (int i = 0; i < CROWD; i++) {
            int id = shmget(IPC_PRIVATE, 4096, 0600);
            CHECK((crowd[i] = shmat(id, NULL, 0)) != MAP_FAILED && shmctl(id, IPC_RMID, NULL) == 0);
            *crowd[i] = id;
        }
        for (int i = 0; i < CROWD; i++) {
            if (i % SPACING == SPACING - 1) ids[kept++] = *crowd[i];
            else shmdt(crowd[i]);
        }
    }
    snapshot();
    for (int i = 0; i < KEPT; i++) {
        int *again = shmat(ids[i], NULL, 0);
        CHECK(again != MAP_FAILED && *again == ids[i]);
    }
}
