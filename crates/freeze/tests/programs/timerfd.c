/* A timerfd keeps the time that it had left, or its unread expiry. */
#include "check.h"

#include <sys/timerfd.h>

int main(void) {
    uint64_t ticks;
    struct itimerspec left;
    int running = timerfd_create(CLOCK_MONOTONIC, 0), expired = timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK);
    timerfd_settime(running, 0, &(struct itimerspec){{5, 0}, {9000, 0}}, NULL);
    timerfd_settime(expired, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL);
    poll(&(struct pollfd){expired, POLLIN}, 1, -1);
    snapshot();
    CHECK(timerfd_gettime(running, &left) == 0 && left.it_value.tv_sec > 8000);
    CHECK(left.it_interval.tv_sec == 5);
    CHECK(read(expired, &ticks, 8) == 8 && ticks == 1);
}
