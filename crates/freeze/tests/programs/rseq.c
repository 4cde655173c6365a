/* A thread stays registered for restartable sequences, whether by the C library or by itself. */
#include "check.h"

#include <linux/rseq.h>

static struct rseq area;

static int enrol(void) {
    return syscall(SYS_rseq, &area, sizeof area, 0, 0x53053053);
}

int main(void) {
    enrol();
    CHECK(enrol() == -1);
    int refusal = errno;
    snapshot();
    CHECK(enrol() == -1 && errno == refusal);
}
