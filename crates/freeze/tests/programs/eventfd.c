/* An eventfd keeps its count. */
#include "check.h"

#include <sys/eventfd.h>

int main(void) {
    eventfd_t count;
    int fd = eventfd(42, EFD_NONBLOCK);
    snapshot();
    CHECK(eventfd_read(fd, &count) == 0 && count == 42 && eventfd_read(fd, &count) == -1);
}
