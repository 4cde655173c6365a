/* A child and a grandchild have 32 MiB of their parent's, but for pages that any of them has changed or dropped. */
#include "check.h"

enum { PAGE = 4096, PAGES = 8192 };
static unsigned char *data, expected[PAGES];

static void set(int page, int value) {
    memset(data + page * PAGE, expected[page] = value, PAGE);
}

int main(void) {
    int ready[2], go[2], generation = 0;
    data = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int page = 0; page < PAGES; page++) set(page, 1 + page % 200);
    CHECK(pipe(ready) == 0 && pipe(go) == 0);
    char *small = strcpy(malloc(100000), "heap");
    pid_t child = 0;
    while (generation < 2 && !(child = fork())) generation++;

    set(10 + generation, 255);
    CHECK(madvise(data + (20 + generation) * PAGE, PAGE, MADV_DONTNEED) == 0);
    expected[20 + generation] = 0;
    for (int more = 0; more < 10 * generation; more++) memset(malloc(100000), 1, 100000);
    if (generation == 1) CHECK(mprotect(data, PAGES * PAGE, PROT_READ) == 0);

    char byte;
    if (generation == 0) {
        CHECK(read(ready[0], &byte, 1) == 1 && read(ready[0], &byte, 1) == 1);
        snapshot();
        put(go[1], "xx");
    } else {
        put(ready[1], "x");
        CHECK(read(go[0], &byte, 1) == 1);
    }
    for (long at = 0; at < PAGES * PAGE; at += PAGE / 2) CHECK(data[at] == expected[at / PAGE]);
    CHECK(!strcmp(small, "heap") && mremap(data, PAGES * PAGE, 2 * PAGES * PAGE, MREMAP_MAYMOVE) != MAP_FAILED);
    return child ? exit_status(child) : 0;
}
