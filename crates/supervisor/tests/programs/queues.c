/* Opens each POSIX queue that is named +NAME with O_CREAT, and unlinks each that is named -NAME. */
#include <err.h>
#include <fcntl.h>
#include <mqueue.h>
#include <stddef.h>

int main(int count, char **arguments) {
    struct mq_attr limits = {.mq_maxmsg = 1, .mq_msgsize = 8};
    for (int at = 1; at < count; at++) {
        char *name = arguments[at], action = *name;
        *name = '/';
        if ((action == '+' ? mq_open(name, O_RDWR | O_CREAT, 0600, &limits) : mq_unlink(name)) < 0) err(1, "%s", name);
    }
}
