/* System V semaphores and message queues keep their ids, keys, values, capacities, messages and what SEM_UNDO has noted. */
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
    struct msqid_ds limits;
    CHECK(msgctl(queue, IPC_STAT, &limits) == 0 && (limits.msg_qbytes = 10, msgctl(queue, IPC_SET, &limits)) == 0);
    int told[2];
    CHECK(pipe(told) == 0);
    pid_t holder = fork();
    if (holder == 0) {
        CHECK(semop(set, (struct sembuf[]){{0, -3, SEM_UNDO}, {1, 700, SEM_UNDO}}, 2) == 0);
        for (put(told[1], "held");;) pause();
    }
    CHECK(gives(told[0], "held"));
    snapshot();
    CHECK(msgctl(queue, IPC_STAT, &limits) == 0 && limits.msg_qbytes == 10);
    struct semid_ds status;
    CHECK(semctl(set, 0, IPC_STAT, &status) == 0 && status.sem_otime != 0);
    CHECK(semctl(set, 0, GETVAL) == 2 && semctl(set, 1, GETVAL) == 32700);
    CHECK(kill(holder, SIGKILL) == 0 && wait(NULL) == holder);
    CHECK(semget(key, 0, 0) == set && semctl(set, 0, GETVAL) == 5 && semctl(set, 1, GETVAL) == 32000);
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == 6 && got.type == 7 && !strcmp(got.text, "first"));
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == 7 && got.type == 3);
    CHECK(msgrcv(queue, &got, 8, 0, IPC_NOWAIT) == -1 && errno == ENOMSG);
    CHECK(semctl(set, 0, IPC_RMID) == 0 && msgctl(queue, IPC_RMID, NULL) == 0);
}
