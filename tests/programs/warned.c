/* Names each SIGUSR1, SIGINT and SIGUSR2 that it gets. After the last, it exits once none has come for a second. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    sigset_t wanted;
    struct timespec second = {1, 0}, *limit = NULL;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigaddset(&wanted, SIGINT);
    sigaddset(&wanted, SIGUSR2);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    setlinebuf(stdout);
    puts("ready");
    for (;;) {
        int number = sigtimedwait(&wanted, NULL, limit);
        if (number > 0) puts(strsignal(number));
        else if (limit) return 0;
        if (number == SIGUSR2) limit = &second;
    }
}
