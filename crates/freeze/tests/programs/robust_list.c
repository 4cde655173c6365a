/* A robust mutex taken before the snapshot tells of its owner's death after it. */
#include "check.h"

static pthread_mutex_t mutex;

static void *die_holding(void *unused) {
    pthread_mutex_lock(&mutex);
    snapshot();
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex, &robust);
    pthread_create(&thread, NULL, die_holding, NULL);
    pthread_join(thread, NULL);
    CHECK(pthread_mutex_trylock(&mutex) == EOWNERDEAD);
}
