/* Interval and POSIX timers keep their ids, signals and the time that they had left. */
#include "check.h"

#include <sys/time.h>

int main(void) {
    timer_t gone, kept;
    sigset_t wanted;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1), sigprocmask(SIG_BLOCK, &wanted, NULL);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value = {7}};
    timer_create(CLOCK_MONOTONIC, &event, &gone), timer_create(CLOCK_MONOTONIC, &event, &kept);
    timer_delete(gone);
    timer_settime(kept, 0, &(struct itimerspec){{5, 0}, {9000, 0}}, NULL);
    alarm(9000);
    snapshot();
    struct itimerspec left;
    siginfo_t info;
    CHECK(alarm(0) > 8000);
    CHECK(timer_settime(kept, 0, &(struct itimerspec){.it_value = {0, 1}}, &left) == 0);
    CHECK(left.it_value.tv_sec > 8000 && left.it_interval.tv_sec == 5);
    CHECK(sigwaitinfo(&wanted, &info) == SIGUSR1 && info.si_value.sival_int == 7);
}
