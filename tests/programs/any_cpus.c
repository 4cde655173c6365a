// Preloaded into a launcher that hwloc has told of a made-up machine, whose CPUs the kernel would refuse.
// It binds nothing, and writes the CPUs that were asked for to the file $BINDINGS/PID.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *cpus) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("BINDINGS"), pid ? pid : getpid());
    FILE *file = fopen(path, "w");
    if (!file) return -1;
    for (size_t cpu = 0; cpu < size * 8; cpu++)
        if (CPU_ISSET_S(cpu, size, cpus)) fprintf(file, "%zu,", cpu);
    return fclose(file);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cpus) {
    (void)pid;
    memset(cpus, 0xff, size);
    return 0;
}
