/* A handler that ends a sleep leaves the true remainder, and waits without a timeout go on. With an argument, job
 * control interrupts them all before the first snapshot does. */
#include "check.h"

#include <semaphore.h>

enum { SLEEP, RAW_SLEEP, POLL, SEMAPHORE, KINDS };
static const long calls[] = {SYS_clock_nanosleep, SYS_nanosleep, SYS_poll, SYS_futex};
static volatile pid_t ids[KINDS];
static int wake[2];
static sem_t posted;
static volatile int64_t slept, is_woken;

static void ignore(int signal) {}

static int64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void *block(void *which) {
    struct timespec asked = {9000, 0}, left, distant = {time(NULL) + 9000, 0};
    ids[(long)which] = gettid();
    switch ((long)which) {
    case POLL: CHECK(poll(&(struct pollfd){wake[0], POLLIN}, 1, -1) == 1); return NULL;
    case SEMAPHORE: CHECK(sem_timedwait(&posted, &distant) == 0); return NULL;
    case SLEEP: CHECK(nanosleep(&asked, &left) == -1 && errno == EINTR); break;
    case RAW_SLEEP: CHECK(syscall(SYS_nanosleep, &asked, &left) == -1 && errno == EINTR); break;
    }
    CHECK(is_woken && nanoseconds(left) <= nanoseconds(asked) - slept);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t threads[KINDS];
    CHECK(pipe(wake) == 0 && sem_init(&posted, 0, 0) == 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
    for (long n = 0; n < KINDS; n++)
        pthread_create(&threads[n], NULL, block, (void *)n), await_call(&ids[n], calls[n]);
    /* At least this much of the sleeps passes before the first snapshot. */
    slept = 400000000;
    usleep(500000);
    if (count > 1) {
        raise(SIGSTOP);
        for (int n = 0; n < KINDS; n++) await_call(&ids[n], SYS_restart_syscall);
    }
    snapshot();
    is_woken = 1;
    put(wake[1], "x"), sem_post(&posted);
    for (int n = SLEEP; n <= RAW_SLEEP; n++) await_call(&ids[n], SYS_restart_syscall), pthread_kill(threads[n], SIGUSR1);
    for (int n = 0; n < KINDS; n++) pthread_join(threads[n], NULL);
}
