/* Guard pages that are no mappings of their own, as the C library puts below a thread's stack. */
#include "check.h"

enum { PAGE = 4096, GUARD_INSTALL = 102, GUARD_BIT = 58 };

static int shows_as_guard(char *page) {
    uint64_t word = 0;
    int map = open("/proc/self/pagemap", O_RDONLY);
    CHECK(pread(map, &word, 8, (uintptr_t)page / PAGE * 8) == 8 && close(map) == 0);
    return word >> GUARD_BIT & 1;
}

int main(void) {
    char *pages = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pages[0] = 1, pages[3 * PAGE] = 3;
    int has_guards = madvise(pages + PAGE, 2 * PAGE, GUARD_INSTALL) == 0 && shows_as_guard(pages + PAGE);
    snapshot();
    CHECK(pages[0] == 1 && pages[3 * PAGE] == 3);
    CHECK(!has_guards || (shows_as_guard(pages + PAGE) && shows_as_guard(pages + 2 * PAGE)));
}
