/* Anonymous, deleted and named shared memory is shared between the same processes again. */
#include "check.h"

static char *map(int fd) {
    CHECK(fd < 0 || ftruncate(fd, 8192) == 0);
    char *memory = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    close(fd);
    return memory;
}

int main(void) {
    char name[64];
    int go[2];
    snprintf(name, sizeof name, "/rankrun-test-%d", getpid());
    char *areas[] = {map(-1), map(open("gone", O_RDWR | O_CREAT, 0600)),
                     map(shm_open(name, O_RDWR | O_CREAT, 0600))};
    CHECK(unlink("gone") == 0 && pipe(go) == 0);
    for (int n = 0; n < 3; n++) areas[n][5000] = 10 + n;
    pid_t child = fork();
    if (!child) {
        CHECK(gives(go[0], "x"));
        for (int n = 0; n < 3; n++) areas[n][5000] += 10;
        return 0;
    }
    snapshot();
    put(go[1], "x");
    CHECK(exit_status(child) == 0 && map(shm_open(name, O_RDWR, 0))[5000] == 22 && shm_unlink(name) == 0);
    for (int n = 0; n < 3; n++) CHECK(areas[n][5000] == 20 + n);
}
