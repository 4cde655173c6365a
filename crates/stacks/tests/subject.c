// Gets into the situation that its argument names, and prints "ready" just before.
// Most situations end at the end of stdin, and the exit status says whether all went as it should.

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Keeps a function's frame on the stack: it is not inlined, and its last call is no jump.
#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))

static void ready(void) { write(1, "ready\n", 6); }

FRAME static int inner(void) {
    char byte;
    return read(0, &byte, 1) != 0;
}

FRAME static int outer(void) {
    ready();
    return inner();
}

FRAME static int huge(void) {
    volatile char array[1 << 20];
    array[0] = 0;
    return outer() + array[0];
}

FRAME static int recurse(int depth) {
    volatile int result = depth ? recurse(depth - 1) : outer();
    return result;
}

FRAME static void *worker(void *unused) { exit(outer()); }

FRAME static void handler(int signal) { _exit(outer()); }

FRAME static int crash(volatile int *nowhere) { return *nowhere; }

FRAME static void spin(void) {
    struct timespec now;
    for (ready();;) clock_gettime(CLOCK_MONOTONIC, &now);
}

// The parent of a vfork sleeps uninterruptibly. This child has its own memory, so it may do as it likes.
FRAME static int stuck(void) {
    if (syscall(SYS_clone, CLONE_VFORK | SIGCHLD, 0, 0, 0, 0) == 0) _exit(outer());
    return 0;
}

static void *await_signal(void *unused) {
    sigset_t none;
    sigemptyset(&none);
    sigtimedwait(&none, NULL, &(struct timespec){.tv_sec = 999});
    exit(2);
}

static void *await_socket(void *unused) {
    int pair[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 999}, sizeof(struct timeval));
    recv(pair[0], pair, 1, 0);
    exit(3);
}

static int await_epoll(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &event);
    ready();
    return epoll_wait(epoll, &event, 1, -1) != 1;
}

static volatile sig_atomic_t received;
static void count(int signal) { received++; }

// A signal that a thread sends itself is handled before the call returns, unless a tracer drops it.
static void *count_signals(void *unused) {
    signal(SIGUSR1, count);
    for (ready();; received = 0)
        if (raise(SIGUSR1) != 0 || received != 1) exit(4);
}

static void *nothing(void *unused) { return NULL; }

static void start(void *(*function)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, NULL) == 0) pthread_detach(thread);
}

FRAME int main(int argc, char **argv) {
#define IS(name) (strcmp(argv[1], name) == 0)
    if (IS("huge")) return huge();
    if (IS("deep")) return recurse(1000);
    if (IS("stuck")) return stuck();
    if (IS("spin")) spin();
    if (IS("threads")) return start(worker), inner();
    if (IS("headless")) start(worker), pthread_exit(NULL);
    if (IS("crash")) return signal(SIGSEGV, handler), crash(NULL);
    if (IS("fragile")) return start(await_signal), start(await_socket), await_epoll();
    if (IS("signals")) return start(count_signals), inner();
    if (IS("dying")) {
        ready();
        for (int left = atoi(argv[2]); left > 0; left--) start(nothing);
        return 42;
    }
    return outer();
}
