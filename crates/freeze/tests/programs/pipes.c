/* Pipes and FIFOs keep their bytes, their capacity, and a closed end. */
#include "check.h"

int main(void) {
    int open_pipe[2], closed[2];
    CHECK(pipe(open_pipe) == 0 && pipe(closed) == 0 && (unlink("fifo"), mkfifo("fifo", 0600)) == 0);
    int fifo = open("fifo", O_RDWR);
    fcntl(open_pipe[0], F_SETPIPE_SZ, 1 << 18);
    put(open_pipe[1], "one "), put(closed[1], "last"), put(fifo, "named");
    close(closed[1]);
    snapshot();
    put(open_pipe[1], "two");
    CHECK(gives(open_pipe[0], "one two") && fcntl(open_pipe[0], F_GETPIPE_SZ) == 1 << 18);
    CHECK(gives(closed[0], "last") && gives(closed[0], "") && gives(fifo, "named"));
}
