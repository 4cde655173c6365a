/* Prints the nanoseconds of a safe point at which no snapshot is wanted. */
#include <rankrun.h>
#include <stdio.h>
#include <time.h>

enum { CALLS = 10000000 };

int main(void) {
    rankrun_job *job;
    struct timespec start, end;
    if (rankrun_job_current(&job)) return 1;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int call = 0; call < CALLS; call++)
        if (rankrun_job_safe_point(job, NULL)) return 1;
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.2f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / CALLS);
    return 0;
}
