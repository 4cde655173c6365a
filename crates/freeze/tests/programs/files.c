/* Offsets, flags and the sharing of descriptions, for named, deleted and /proc files. */
#include "check.h"

int main(void) {
    int named = open("data", O_RDWR | O_CREAT | O_TRUNC, 0600);
    int deleted = open("gone", O_RDWR | O_CREAT, 0600);
    int twin = fcntl(named, F_DUPFD_CLOEXEC, 100), apart = open("data", O_RDONLY | O_NONBLOCK);
    int directory = open(".", O_RDONLY | O_DIRECTORY), status = open("/proc/self/comm", O_RDONLY);
    int system = open("/proc/sys/kernel/ostype", O_RDONLY);
    put(named, "0123456789"), put(deleted, "still here");
    lseek(named, 4, SEEK_SET), lseek(deleted, 6, SEEK_SET), unlink("gone");
    snapshot();
    CHECK(gives(twin, "456789") && gives(named, "") && gives(apart, "0123456789") && gives(deleted, "here"));
    CHECK(fcntl(twin, F_GETFD) == FD_CLOEXEC && fcntl(named, F_GETFD) == 0);
    CHECK(fcntl(apart, F_GETFL) & O_NONBLOCK);
    CHECK(faccessat(directory, "data", R_OK, 0) == 0 && gives(status, "files\n"));
    CHECK(gives(system, "Linux\n") && open("/dev/null", O_RDONLY) == system + 1);
}
