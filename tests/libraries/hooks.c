/* Hooks from C. hooks.py does the same.
 *
 * A file named `refuse` fails a snapshot, one named `thread` moves the hooks there, and one named `end` ends the job.
 */
#include <unistd.h>

#include "check.h"

static char state[16] = "fresh";

static const char *before(void *name) {
    printf("before %s\n", (char *)name);
    return !strcmp(name, "bottom") && !access("refuse", F_OK) ? "the database is busy" : NULL;
}

static const char *after(rankrun_sequel sequel, const rankrun_restart *restart, void *name) {
    const char *kinds[] = {"", "continued", "stopping", "restarted"}, *word = "";
    for (const char *const *variable = restart ? restart->environment : NULL; variable && *variable; variable++) {
        if (!strncmp(*variable, "WORD=", 5) && *restart->host) word = *variable + 5;
    }
    printf("after %s %s%s\n", (char *)name, kinds[sequel], word);
    return NULL;
}

static FILE *open_state(const char *directory, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/state", directory);
    return fopen(path, mode);
}

static const char *save(const char *directory, void *text) {
    FILE *file = open_state(directory, "w");
    return file && fputs(text, file) >= 0 && !fclose(file) ? NULL : "cannot write the state";
}

int main(void) {
    rankrun_job *job;
    rankrun_stall *stall;
    rankrun_bytes directory;
    uint64_t id;
    setvbuf(stdout, NULL, _IOLBF, 0);
    OK(rankrun_job_current(&job));
    if (rankrun_job_restored_from(job, &directory) == RANKRUN_OK) CHECK(fgets(state, sizeof state, open_state(directory.data, "r")));
    OK(rankrun_job_allow_snapshots(job, false));
    OK(rankrun_job_stall(job, &stall));
    OK(rankrun_job_on_save(job, save, "saved"));
    OK(rankrun_job_add_hooks(job, before, after, "bottom", NULL));
    OK(rankrun_job_add_hooks(job, before, NULL, "removed", &id));
    OK(rankrun_job_add_hooks(job, before, after, "top", NULL));
    OK(rankrun_job_remove_hooks(job, id));
    rankrun_stall_free(stall);
    OK(rankrun_job_allow_snapshots(job, true));

    rankrun_sequel sequel = RANKRUN_NO_SNAPSHOT;
    OK(rankrun_job_request_snapshot(job));
    while (sequel == RANKRUN_NO_SNAPSHOT) OK(rankrun_job_safe_point(job, &sequel));
    CHECK(sequel == RANKRUN_CONTINUED);
    bool is_on_thread = !access("thread", F_OK);
    if (is_on_thread) OK(rankrun_job_run_hooks_on_thread(job));
    printf("up %s\n", state);
    while (access("end", F_OK)) {
        if (!is_on_thread) OK(rankrun_job_safe_point(job, NULL));
        usleep(1000);
    }
}
