/* Facts, values, messages and losses from C, on 3 ranks with --keep-going. Rank 2 fails; the others print `job ok`. */
#include <semaphore.h>

#include "check.h"

static rankrun_job *job;
static uint32_t rank, next, previous;

static void check_facts_and_values(void) {
    rankrun_facts facts;
    rankrun_bytes text;
    OK(rankrun_job_facts(job, &facts));
    CHECK(facts.is_launched && facts.hosts == 1 && !facts.restarts && facts.checkpoint_mode == RANKRUN_CHECKPOINT_NONE);
    OK(rankrun_job_id(job, &text));
    CHECK(says(text, getenv("RANKRUN_JOB")));
    OK(rankrun_job_host(job, 0, &text));
    CHECK(says(text, getenv("RANKRUN_HOST")));
    OK(rankrun_job_host_of(job, next, &text));
    CHECK(says(text, getenv("RANKRUN_HOST")));
    FAILS(rankrun_job_host(job, 1, &text), RANKRUN_INVALID, "no host 1");
    FAILS(rankrun_job_restored_from(job, &text), RANKRUN_NOT_FOUND, "snapshot");
    FAILS(rankrun_job_request_snapshot(job), RANKRUN_INVALID, "--checkpoint-dir");

    const char *names[] = {"zero", "one", "two"};
    OK(rankrun_job_put(job, "name", names[rank], strlen(names[rank])));
    OK(rankrun_job_get(job, next, "name", RANKRUN_FOREVER, &text));
    CHECK(says(text, names[next]));
    if (rank != 1) OK(rankrun_job_fence(job, (uint32_t[]){0, 2}, 2, false, RANKRUN_FOREVER));
    OK(rankrun_job_fence(job, NULL, 0, true, RANKRUN_FOREVER));
    OK(rankrun_job_try_get(job, previous, "name", &text));
    CHECK(says(text, names[previous]));
    FAILS(rankrun_job_try_get(job, previous, "colour", &text), RANKRUN_NOT_FOUND, "colour");

    rankrun_store *store;
    OK(rankrun_store_open("rankrun:", 0, &store));
    if (rank == 1) OK(rankrun_store_set(store, "shared", "yes", 3));
    OK(rankrun_store_wait(store, "shared", RANKRUN_FOREVER, &text));
    CHECK(says(text, "yes"));
    rankrun_store_free(store);
}

static bool always(void *user) { return !user; }

static void check_messages(void) {
    rankrun_message message;
    rankrun_receiver *receiver;
    rankrun_sending *sending;
    rankrun_part parts[] = {{"head", 4}, {NULL, 0}, {"body", 4}};
    OK(rankrun_job_listen(job, previous, 1, &receiver));
    OK(rankrun_job_send(job, next, 1, "one", 3));
    OK(rankrun_job_send_parts(job, next, 1, parts, 3, RANKRUN_FOREVER));
    OK(rankrun_job_start_send(job, next, 1, parts, 1, &sending));
    OK(rankrun_sending_wait(sending, RANKRUN_FOREVER));
    rankrun_sending_free(sending);
    const char *expected[] = {"one", "headbody", "head"};
    for (int i = 0; i < 3; i++) {
        OK(rankrun_receiver_wait(receiver, RANKRUN_FOREVER, &message));
        CHECK(message.source == previous && message.tag == 1 && says(message.bytes, expected[i]));
    }
    FAILS(rankrun_receiver_wait(receiver, 0, &message), RANKRUN_TIMEOUT, "tag 1");
    OK(rankrun_receiver_cancel(receiver));
    FAILS(rankrun_receiver_wait(receiver, 0, &message), RANKRUN_CANCELLED, "cancelled");
    rankrun_receiver_free(receiver);

    OK(rankrun_job_start_recv(job, RANKRUN_ANY_RANK, 2, &receiver));
    if (rank == 0) {
        OK(rankrun_job_broadcast(job, 2, "all", 3));
    } else {
        OK(rankrun_receiver_wait(receiver, RANKRUN_FOREVER, &message));
        CHECK(message.source == 0 && says(message.bytes, "all"));
    }
    rankrun_receiver_free(receiver);

    double seconds = 0;
    OK(rankrun_job_ping(job, next, RANKRUN_FOREVER, &seconds));
    CHECK(seconds > 0);
    OK(rankrun_job_set_interrupt(job, always, NULL));
    FAILS(rankrun_job_recv(job, next, 9, RANKRUN_FOREVER, &message), RANKRUN_INTERRUPTED, "interrupted");
    rankrun_store *store;
    OK(rankrun_store_open("rankrun:", 0, &store));
    FAILS(rankrun_store_wait(store, "never", RANKRUN_FOREVER, &message.bytes), RANKRUN_INTERRUPTED, "interrupted");
    rankrun_store_free(store);
    OK(rankrun_job_set_interrupt(job, NULL, NULL));

    rankrun_bytes uri;
    rankrun_job *tool;
    uint32_t named;
    OK(rankrun_job_uri(job, rank, &uri));
    OK(rankrun_job_attach(uri.data, &named, &tool));
    free(uri.data);
    OK(rankrun_job_send(tool, named, 3, "tool", 4));
    OK(rankrun_job_recv(job, RANKRUN_ANY_RANK, 3, RANKRUN_FOREVER, &message));
    CHECK(message.source == rankrun_job_rank(tool) && says(message.bytes, "tool"));
    rankrun_job_free(tool);
}

static void hear(const rankrun_loss *loss, void *heard) {
    CHECK(loss->count == 1 && loss->ranks[0] == 2 && !loss->is_host && strstr(loss->message, loss->host));
    sem_post(heard);
}

static void check_losses(void) {
    static sem_t heard;
    uint64_t id;
    rankrun_message message;
    sem_init(&heard, 0, 0);
    OK(rankrun_job_on_loss(job, hear, &heard, &id));
    OK(rankrun_job_fence(job, NULL, 0, false, RANKRUN_FOREVER));
    /* A rank that failed sooner could fail the others' fence. */
    if (rank < 2) OK(rankrun_job_send(job, 2, 4, NULL, 0));
    for (uint32_t from = 0; rank == 2; from++) {
        OK(rankrun_job_recv(job, from, 4, RANKRUN_FOREVER, &message));
        if (from == 1) exit(3);
    }
    FAILS(rankrun_job_recv(job, 2, 4, RANKRUN_FOREVER, &message), RANKRUN_LOST, "rank 2");
    CHECK(rankrun_last_error_rank() == 2 && !sem_wait(&heard));
    OK(rankrun_job_losses(job, hear, &heard));
    CHECK(!sem_trywait(&heard));
    OK(rankrun_job_remove_handler(job, id));
    FAILS(rankrun_job_remove_handler(job, id), RANKRUN_NOT_FOUND, "handler");
}

int main(void) {
    OK(rankrun_job_current(&job));
    CHECK(rankrun_job_size(job) == 3);
    rank = rankrun_job_rank(job), next = (rank + 1) % 3, previous = (rank + 2) % 3;
    check_facts_and_values();
    check_messages();
    check_losses();
    rankrun_job_free(job);
    puts("job ok");
}
