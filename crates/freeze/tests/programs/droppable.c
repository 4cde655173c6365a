/* Droppable memory, where the vDSO keeps the key for `getrandom`, is empty after every restart. */
#include "check.h"

enum { DROPPABLE = 8 };

int main(void) {
    char *key = mmap(NULL, 4096, PROT_READ | PROT_WRITE, DROPPABLE | MAP_ANONYMOUS, -1, 0);
    for (int life = 0; life < 2; life++) {
        if (key != MAP_FAILED) *key = 1;
        snapshot();
        CHECK(key == MAP_FAILED || *key == 0);
    }
}
