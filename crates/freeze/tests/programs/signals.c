/* Handlers, masks, the signal stack, and pending signals with their values and order. */
#include "check.h"

static char stack[1 << 16];
static volatile int seen;

static void handle(int signal, siginfo_t *info, void *context) {
    CHECK((char *)&context > stack && (char *)&context < stack + sizeof stack);
    seen = signal == SIGUSR1 ? seen + 100 : seen + 1;
    CHECK(signal == SIGUSR1 || info->si_value.sival_int == seen % 100);
}

int main(void) {
    sigset_t both;
    sigemptyset(&both), sigaddset(&both, SIGUSR1), sigaddset(&both, SIGRTMIN);
    struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_ONSTACK, .sa_mask = both};
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGUSR1, &action, NULL), sigaction(SIGRTMIN, &action, NULL);
    signal(SIGUSR2, SIG_IGN);
    sigprocmask(SIG_BLOCK, &both, NULL);
    raise(SIGUSR1);
    for (int value = 1; value <= 2; value++) sigqueue(getpid(), SIGRTMIN, (union sigval){value});
    snapshot();
    raise(SIGUSR2);
    CHECK(seen == 0);
    sigprocmask(SIG_UNBLOCK, &both, NULL);
    CHECK(seen == 102);
}
