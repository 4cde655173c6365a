/* Heap, stack, protected pages and a vast, sparse reservation. Heap and stack still grow. */
#include "check.h"

static int descend(int depth) {
    volatile char frame[4096] = {1};
    return depth ? descend(depth - 1) + frame[0] : 0;
}

int main(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *sparse = mmap(NULL, 16L << 30, PROT_READ | PROT_WRITE, flags, -1, 0), *heap = strdup("heap");
    char *hidden = mmap(NULL, 4096, PROT_READ | PROT_WRITE, flags, -1, 0), *top = sbrk(0);
    sparse[9L << 30] = 9, hidden[5] = 5;
    mprotect(hidden, 4096, PROT_NONE);
    snapshot();
    CHECK(sparse[9L << 30] == 9 && sparse[1L << 30] == 0 && !strcmp(heap, "heap"));
    CHECK(write(1, hidden, 1) == -1 && mprotect(hidden, 4096, PROT_READ) == 0 && hidden[5] == 5);
    CHECK(sbrk(1 << 20) == top && descend(512) == 512);
}
