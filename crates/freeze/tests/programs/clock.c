/* The vDSO still works, agrees with the kernel, and its monotonic clock has not gone back. */
#include "check.h"

static int64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

int main(void) {
    struct timespec before, fast, slow, again;
    clock_gettime(CLOCK_MONOTONIC, &before);
    snapshot();
    clock_gettime(CLOCK_MONOTONIC, &fast);
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &slow);
    clock_gettime(CLOCK_MONOTONIC, &again);
    CHECK(nanoseconds(before) <= nanoseconds(fast) && nanoseconds(fast) <= nanoseconds(slow));
    CHECK(nanoseconds(slow) <= nanoseconds(again));
}
