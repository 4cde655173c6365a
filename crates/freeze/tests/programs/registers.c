/* A thread that is computing keeps its vector registers and its rounding mode. */
#include "check.h"

#include <xmmintrin.h>

static volatile int spinning, done;

static void *spin(void *unused) {
    uint64_t before[4] = {1, 2, 3, 4}, after[4];
    _MM_SET_ROUNDING_MODE(_MM_ROUND_UP);
    __asm__ volatile("vmovdqu %3, %%ymm9; movl $1, %1; 1: pause; cmpl $0, %2; je 1b; vmovdqu %%ymm9, %0"
                     : "=m"(after), "=m"(spinning)
                     : "m"(done), "m"(before)
                     : "xmm9", "cc");
    CHECK(!memcmp(before, after, sizeof after) && _MM_GET_ROUNDING_MODE() == _MM_ROUND_UP);
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
    while (!spinning) sched_yield();
    snapshot();
    done = 1;
    pthread_join(thread, NULL);
}
