/* Opens and closes connections without pause, under a hail of signals. */
#include "inet.h"

#include <sys/time.h>

static void ignore(int signal) {}

static void *answer(void *listener) {
    for (;;) {
        Address from;
        int fd = accept(*(int *)listener, (struct sockaddr *)&from, &(socklen_t){sizeof from});
        CHECK(fd >= 0 && write(fd, &from, sizeof from) == sizeof from && gives(fd, ""));
        close(fd);
    }
}

/* Prints a line for each newline on its input, once it has made some more connections. */
int main(void) {
    pthread_t thread;
    int listener = listen_at(address("127.0.0.1", 0));
    Address server = name_of(listener), seen;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 700}, {0, 700}}, NULL);
    pthread_create(&thread, NULL, answer, &listener);
    fcntl(0, F_SETFL, O_NONBLOCK);
    for (int made = 1;; made++) {
        int fd = connect_to(server);
        CHECK(fd >= 0 && read(fd, &seen, sizeof seen) == sizeof seen);
        CHECK(same(seen, name_of(fd)) && same(peer_of(fd), server));
        close(fd);
        if (made % 50 == 0 && gives(0, "\n")) put(1, "ready\n");
    }
}
