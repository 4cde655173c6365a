/* Locks of all three kinds still keep others out, and only from their own ranges. */
#include "check.h"

#include <sys/file.h>

static int lock(int fd, int command, int start) {
    return fcntl(fd, command, &(struct flock){.l_type = F_WRLCK, .l_start = start, .l_len = 10});
}

int main(void) {
    int fd = open("locked", O_RDWR | O_CREAT, 0600);
    CHECK(flock(fd, LOCK_EX) == 0 && lock(fd, F_SETLK, 0) == 0 && lock(fd, F_OFD_SETLK, 20) == 0);
    snapshot();
    int rival = open("locked", O_RDWR);
    CHECK(flock(rival, LOCK_SH | LOCK_NB) == -1 && lock(rival, F_OFD_SETLK, 10) == 0);
    CHECK(lock(rival, F_OFD_SETLK, 0) == -1 && lock(rival, F_OFD_SETLK, 20) == -1);
}
