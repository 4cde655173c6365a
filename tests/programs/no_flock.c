/* Preloaded, it makes every file system like Lustre mounted with `noflock`. */
#include <errno.h>

int flock(int descriptor, int operation) {
    (void)descriptor, (void)operation;
    errno = ENOSYS;
    return -1;
}
