/* Threads keep their ids, names and thread-local storage, the locks they hold, and can be joined. */
#include "check.h"

static __thread long own;
static pthread_barrier_t meet;
static pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void *run(void *value) {
    char name[16];
    pid_t id = gettid();
    own = (long)value;
    pthread_setname_np(pthread_self(), "worker");
    pthread_barrier_wait(&meet);
    pthread_barrier_wait(&meet);
    CHECK(gettid() == id && pthread_kill(pthread_self(), 0) == 0);
    CHECK(pthread_getname_np(pthread_self(), name, sizeof name) == 0 && !strcmp(name, "worker"));
    return (void *)own;
}

int main(void) {
    pthread_t threads[3];
    pthread_barrier_init(&meet, NULL, 4);
    for (long n = 0; n < 3; n++) pthread_create(&threads[n], NULL, run, (void *)n);
    pthread_mutex_lock(&recursive);
    pthread_barrier_wait(&meet);
    snapshot();
    pthread_barrier_wait(&meet);
    CHECK(pthread_mutex_unlock(&recursive) == 0);
    for (long n = 0; n < 3; n++) {
        void *value;
        CHECK(pthread_join(threads[n], &value) == 0 && (long)value == n);
    }
}
