/* POSIX message queues keep their names, limits, messages and priorities, and so does one that has no name left. */
#include "check.h"

#include <mqueue.h>

static int yields(mqd_t queue, const char *text, unsigned priority) {
    char got[16];
    unsigned its;
    return mq_receive(queue, got, sizeof got, &its) == (ssize_t)strlen(text) + 1 && !strcmp(got, text) && its == priority;
}

int main(void) {
    char name[32];
    sprintf(name, "/test-%d", getpid());
    struct mq_attr limits = {.mq_maxmsg = 3, .mq_msgsize = 16};
    mqd_t nameless = mq_open(name, O_RDWR | O_CREAT | O_EXCL, 0600, &limits);
    CHECK(mq_unlink(name) == 0 && mq_send(nameless, "alone", 6, 0) == 0);
    mqd_t writer = mq_open(name, O_WRONLY | O_CREAT | O_EXCL | O_NONBLOCK, 0600, &limits);
    CHECK(mq_send(writer, "low", 4, 1) == 0 && mq_send(writer, "high", 5, 9) == 0 && mq_send(writer, "last", 5, 1) == 0);
    snapshot();
    CHECK(mq_send(writer, "", 1, 0) == -1 && errno == EAGAIN);
    mqd_t reader = mq_open(name, O_RDONLY);
    CHECK(yields(reader, "high", 9) && yields(reader, "low", 1) && yields(reader, "last", 1));
    CHECK(yields(nameless, "alone", 0) && mq_unlink(name) == 0);
}
