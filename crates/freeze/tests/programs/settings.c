/* Limits, directory, umask, user, host name, and what /proc says of the program. */
#include "check.h"

#include <sys/resource.h>

int main(int count, char **arguments) {
    char before[3][4096] = {0}, after[3][4096] = {0};
    struct rlimit limit = {33, 44};
    uid_t user = getuid();
    CHECK(count == 1 && (mkdir("below", 0700), chdir("below")) == 0 && setrlimit(RLIMIT_NOFILE, &limit) == 0);
    umask(027);
    CHECK(getcwd(before[0], 4096) && readlink("/proc/self/exe", before[1], 4096) > 0);
    gethostname(before[2], 4096);
    snapshot();
    CHECK(getcwd(after[0], 4096) && readlink("/proc/self/exe", after[1], 4096) > 0);
    gethostname(after[2], 4096);
    CHECK(!memcmp(before, after, sizeof after) && umask(0) == 027 && getuid() == user);
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur == 33 && limit.rlim_max == 44);
    CHECK(read(open("/proc/self/cmdline", O_RDONLY), after[0], 4096) > 0 && !strcmp(after[0], arguments[0]));
    CHECK(user == 0 || chroot("/") == -1);
}
