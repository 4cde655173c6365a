/* in_vdso handlers|threads SNAPSHOTS: is inside the vDSO at each snapshot, and the time is right afterwards. */
#include "in_vdso.h"

#include <dlfcn.h>

int main(int count, char **arguments) {
    int snapshots = atoi(arguments[2]);
    if (!strcmp(arguments[1], "handlers")) {
        for (int life = 0, approach = 0; life < snapshots; life++) {
            inside_readings(READINGS, snapshot);
            /* Only the first restart lengthens the way to the vDSO. */
            CHECK(life < 2 || nest.approach == approach);
            approach = nest.approach;
        }
    } else {
        pthread_t threads[CPU];
        for (intptr_t kind = 0; kind < CPU; kind++) CHECK(!pthread_create(&threads[kind], NULL, spin, (void *)kind));
        while (snapshots--) snapshot();
        spinning = 0;
        for (int kind = 0; kind < CPU; kind++) pthread_join(threads[kind], NULL);
    }
    /* The dynamic linker can still read the vDSO that it knows. */
    time_t (*looked_up)(time_t *) = dlsym(dlopen("linux-vdso.so.1", RTLD_NOW | RTLD_NOLOAD), "__vdso_time");
    time_t before = time(NULL);
    CHECK(looked_up && looked_up(NULL) >= before);
}
