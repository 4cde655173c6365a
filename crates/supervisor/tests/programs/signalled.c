/* Makes trapped calls under a storm of signals whose handler lacks SA_RESTART. Only a call that blocks may fail. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static volatile long signals;

static void count(int signal) {
    (void)signal, signals++;
}

static void *nothing(void *unused) {
    return unused;
}

static void make_calls(int file, int listener) {
    for (long until = signals + 500; signals < until;) {
        struct sockaddr_in name;
        CHECK(pwrite(file, "x", 1, 0) == 1);
        CHECK(syscall(SYS_ftruncate, file, 0) == 0);
        CHECK(getsockname(listener, (struct sockaddr *)&name, &(socklen_t){sizeof name}) == 0);
        CHECK(accept(listener, NULL, NULL) == -1 && errno == EAGAIN);
    }
}

int main(void) {
    int file = open("file", O_WRONLY | O_CREAT, 0600), listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    pthread_t thread;
    CHECK(bind(listener, (struct sockaddr *)&loopback, sizeof loopback) == 0 && listen(listener, 1) == 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1500}, {0, 1500}}, NULL);
    make_calls(file, listener);
    /* A process that has had a second thread makes its cancellable calls in another way. */
    CHECK(pthread_create(&thread, NULL, nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
    make_calls(file, listener);
    CHECK(fcntl(listener, F_SETFL, 0) == 0 && accept(listener, NULL, NULL) == -1 && errno == EINTR);
}
