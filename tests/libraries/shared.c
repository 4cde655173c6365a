/* Each rank saves a file in the directory that all share. After a restart, each looks for the files of the first two. */
#include <unistd.h>

#include "check.h"

static const char *save(const char *directory, void *rank) {
    char path[4096];
    snprintf(path, sizeof path, "%s/of-%s", directory, (char *)rank);
    FILE *file = fopen(path, "w");
    return file && !fclose(file) ? NULL : "cannot write the state";
}

int main(void) {
    rankrun_job *job;
    rankrun_bytes directory;
    OK(rankrun_job_current(&job));
    if (rankrun_job_restored_from(job, &directory) == RANKRUN_OK) {
        CHECK(!chdir(directory.data) && !access("of-0", F_OK) && !access("of-1", F_OK));
        return puts("found both") < 0;
    }
    OK(rankrun_job_on_save_shared(job, save, getenv("RANKRUN_RANK")));
    puts("up");
    fflush(stdout);
    for (;; usleep(1000)) OK(rankrun_job_safe_point(job, NULL));
}
