/* A POSIX message queue keeps its messages although no process has it open. */
#include "check.h"

#include <mqueue.h>

int main(int count, char **arguments) {
    char got[16];
    mqd_t queue = mq_open(arguments[1], O_WRONLY | O_CREAT | O_EXCL, 0600, &(struct mq_attr){.mq_maxmsg = 2, .mq_msgsize = 16});
    CHECK(mq_send(queue, "kept", 5, 0) == 0 && mq_close(queue) == 0);
    snapshot();
    queue = mq_open(arguments[1], O_RDONLY | O_NONBLOCK);
    CHECK(mq_receive(queue, got, sizeof got, NULL) == 5 && !strcmp(got, "kept") && mq_unlink(arguments[1]) == 0);
}
