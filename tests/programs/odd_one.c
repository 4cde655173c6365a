/* `odd_one RANK`: that rank waits in stuck_here(), and the others in wait_for_work(). */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((noipa)) void stuck_here(void) {
    for (;;) pause();
}

__attribute__((noipa)) void wait_for_work(void) {
    for (;;) pause();
}

int main(int argc, char **argv) {
    puts("up"), fflush(stdout);
    if (!strcmp(getenv("RANKRUN_RANK"), argv[1])) stuck_here();
    wait_for_work();
}
