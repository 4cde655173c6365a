/* Files that NFS has hidden, and SSSD's cache, are not needed at a restart. The test removes them before it. */
#include "check.h"

static char *map_new(const char *path, int kind, int *kept) {
    put(creat(path, 0600), path);
    int fd = open(path, O_RDONLY);
    char *mapped = mmap(NULL, 4096, PROT_READ, kind, fd, 0);
    if (kept) *kept = dup2(fd, 100);
    close(fd), close(fd - 1);
    return mapped;
}

int main(void) {
    int cache;
    struct stat status;
    CHECK(!mkdir("gone", 0700) && !mkdir("gone/sss", 0700) && !mkdir("gone/sss/mc", 0700));
    char *library = map_new("gone/.nfs000000000000000100000001", MAP_PRIVATE, NULL);
    char *shared = map_new("gone/.nfs000000000000000200000002", MAP_SHARED, NULL);
    char *users = map_new("gone/sss/mc/passwd", MAP_SHARED, &cache);
    snapshot();
    CHECK(strstr(library, "00001") && strstr(shared, "00002") && strstr(users, "passwd"));
    /* That is how SSSD's clients tell that they must open the cache again. */
    CHECK(fstat(cache, &status) == 0 && status.st_nlink == 0);
}
