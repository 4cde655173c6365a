/* System V semaphores and message queues keep their ids, keys, values and messages. */
#include "check.h"

#include <sys/msg.h>
#include <sys/sem.h>

int main(void) {
    struct { long type; char text[8]; } first = {7, "first"}, second = {3, "second"}, got;
    semctl(semget(IPC_PRIVATE, 1, 0600), 0, IPC_RMID);
    key_t key = getpid();
    int set = semget(key, 2, IPC_CREAT | IPC_EXCL | 0600), queue = msgget(IPC_PRIVATE, 0600);
    CHECK(semctl(set, 0, SETALL, (unsigned short[]){5, 32000}) == 0);
    CHECK(msgsnd(queue, &first, 6, 0) == 0 && msgsnd(queue, &second, 7, 0) == 0);
    snapshot();
    CHECK(semget(key, 0, 0) == set && semctl(set, 0, GETVAL) == 5 && semctl(set, 1, GETVAL) == 32000);
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == 6 && got.type == 7 && !strcmp(got.text, "first"));
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == 7 && got.type == 3);
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == -1 && errno == ENOMSG);
    CHECK(semctl(set, 0, IPC_RMID) == 0 && msgctl(queue, IPC_RMID, NULL) == 0);
}
