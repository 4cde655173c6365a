/* Stores and contexts from C, on 2 to 8 ranks. Each rank prints `context ok`. */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <unistd.h>

#include "check.h"

enum { MOST = 8 };
static uint32_t rank, size, last;

static void check_stores(void) {
    rankrun_store *store, *part;
    rankrun_bytes value;
    FAILS(rankrun_store_open("nowhere", 0, &store), RANKRUN_INVALID, "not the URL");
    FAILS(rankrun_store_open(NULL, 0, &store), RANKRUN_INVALID, "`url` is null");
    OK(rankrun_store_from_env(RANKRUN_FOREVER, &rank, &size, &store));
    last = size - 1;
    OK(rankrun_store_prefixed(store, "part", &part));
    if (rank == last) OK(rankrun_store_set(part, "key", "value", 5));
    OK(rankrun_store_wait(store, "part/key", RANKRUN_FOREVER, &value));
    CHECK(says(value, "value"));
    OK(rankrun_store_get(part, "key", &value));
    CHECK(says(value, "value"));
    FAILS(rankrun_store_get(store, "key", &value), RANKRUN_NOT_FOUND, "key");
    FAILS(rankrun_store_wait(store, "key", 0.001, &value), RANKRUN_TIMEOUT, "key");
    rankrun_store_free(store);

    rankrun_context *context;
    rankrun_options apart = {.timeout = 120, .memory_domain = rank, .lazy = true};
    OK(rankrun_context_new(rank, size, part, &apart, &context));
    CHECK(rankrun_context_hosts(context) == size && !rankrun_context_is_local(context, (rank + 1) % size));
    OK(rankrun_barrier(context));
    rankrun_context_free(context);
    rankrun_store_free(part);
    rankrun_store_free(NULL);
}

#define CHECK_SUM(element, type)                            \
    do {                                                    \
        element data[2] = {(element)rank, 1};               \
        OK(rankrun_allreduce(context, data, 2, type, RANKRUN_SUM)); \
        CHECK(data[0] == (element)(size * last / 2) && data[1] == (element)size); \
        data[0] = (element)(rank ? 1 : -1);                 \
        OK(rankrun_allreduce(context, data, 1, type, RANKRUN_MIN)); \
        CHECK(data[0] == ((element)-1 < 1 ? (element)-1 : 1)); \
    } while (0)

static void keep_right(void *left, const void *right, size_t count, void *user) {
    memcpy(left, right, count * *(size_t *)user);
}

static void check_reductions(const rankrun_context *context) {
    CHECK_SUM(int8_t, RANKRUN_INT8);
    CHECK_SUM(int16_t, RANKRUN_INT16);
    CHECK_SUM(int32_t, RANKRUN_INT32);
    CHECK_SUM(int64_t, RANKRUN_INT64);
    CHECK_SUM(uint8_t, RANKRUN_UINT8);
    CHECK_SUM(uint16_t, RANKRUN_UINT16);
    CHECK_SUM(uint32_t, RANKRUN_UINT32);
    CHECK_SUM(uint64_t, RANKRUN_UINT64);
    CHECK_SUM(float, RANKRUN_FLOAT32);
    CHECK_SUM(double, RANKRUN_FLOAT64);
    /* 1 + 1 + 0 + ... = 2 */
    uint16_t half = rank < 2 ? 0x3C00 : 0, brain = rank < 2 ? 0x3F80 : 0;
    OK(rankrun_allreduce(context, &half, 1, RANKRUN_FLOAT16, RANKRUN_SUM));
    OK(rankrun_allreduce(context, &brain, 1, RANKRUN_BFLOAT16, RANKRUN_SUM));
    CHECK(half == 0x4000 && brain == 0x4000);

    int sum = 0, product = 1, all = ~0, any = 0, odd = 0;
    for (int x = 6; x < 6 + 4 * (int)size; x += 4) sum += x, product *= x, all &= x, any |= x, odd ^= x;
    int expected[] = {sum, product, 6, 6 + 4 * (int)last, sum / (int)size, all, any, odd};
    for (rankrun_op op = RANKRUN_SUM; op <= RANKRUN_XOR; op++) {
        for (rankrun_algorithm algorithm = RANKRUN_AUTO; algorithm <= RANKRUN_TWO_LEVEL; algorithm++) {
            int x = 6 + 4 * rank;
            OK(rankrun_allreduce_with(context, &x, 1, RANKRUN_INT32, op, algorithm));
            CHECK(x == expected[op - RANKRUN_SUM]);
        }
    }
    uint32_t pair[] = {rank, 2 * rank};
    size_t width = sizeof *pair;
    OK(rankrun_allreduce_custom(context, pair, 2, RANKRUN_UINT32, keep_right, &width));
    CHECK(pair[0] == last && pair[1] == 2 * last);
    OK(rankrun_allreduce(context, NULL, 0, RANKRUN_FLOAT32, RANKRUN_SUM));
}

static void check_collectives(const rankrun_context *context) {
    const rankrun_type u32 = RANKRUN_UINT32;
    uint32_t x = rank + 1, in[MOST * MOST], out[MOST * MOST];
    size_t counts[MOST], own[MOST];
    for (uint32_t i = 0; i < MOST * MOST; i++) in[i] = 100 * rank + i;
    for (uint32_t r = 0; r < size; r++) counts[r] = r, own[r] = rank;
    const uint32_t hundreds = 100 * size * last / 2, start = rank * (rank - 1) / 2;

    OK(rankrun_reduce(context, &x, 1, u32, RANKRUN_SUM, last));
    CHECK(x == (rank == last ? size * (size + 1) / 2 : rank + 1));
    OK(rankrun_broadcast(context, &x, 1, u32, last));
    CHECK(x == size * (size + 1) / 2);
    OK(rankrun_reduce_scatter(context, in, out, 2, u32, RANKRUN_SUM));
    CHECK(out[1] == hundreds + size * (2 * rank + 1));
    OK(rankrun_reduce_scatterv(context, in, out, counts, u32, RANKRUN_SUM));
    CHECK(rank == 0 || out[0] == hundreds + size * start);
    out[rank] = 7 * rank;
    OK(rankrun_allgather(context, &out[rank], out, 1, u32));
    for (uint32_t r = 0; r < size; r++) CHECK(out[r] == 7 * r);
    OK(rankrun_allgatherv(context, in, out, counts, u32));
    for (uint32_t r = 1; r < size; r++) CHECK(out[r * (r - 1) / 2] == 100 * r);
    OK(rankrun_gather(context, in, rank == last ? out : NULL, 2, u32, last));
    for (uint32_t r = 0; r < size && rank == last; r++) CHECK(out[2 * r + 1] == 100 * r + 1);
    OK(rankrun_scatter(context, rank == last ? in : NULL, out, 2, u32, last));
    CHECK(out[1] == 100 * last + 2 * rank + 1);
    OK(rankrun_alltoallv(context, in, counts, out, own, u32));
    for (uint32_t r = 0; r < size && rank > 0; r++) CHECK(out[r * rank] == 100 * r + start);
    OK(rankrun_alltoall(context, in, in, 1, u32));
    for (uint32_t r = 0; r < size; r++) CHECK(in[r] == 100 * r + rank);

    rankrun_context *part;
    OK(rankrun_context_split(context, rank == 0 ? -1 : 5, -(int64_t)rank, &part));
    CHECK(rank == 0 ? !part : rankrun_context_size(part) == last && rankrun_context_rank(part) == last - rank);
    rankrun_context_free(part);
}

static int broadcast_from_last(const rankrun_context *context, void *data) {
    return rankrun_broadcast(context, data, 1, RANKRUN_UINT32, last);
}

static int broadcast_from_nobody(const rankrun_context *context, void *data) {
    return rankrun_broadcast(context, data, 1, RANKRUN_UINT32, size);
}

static void check_background(const rankrun_context *context) {
    uint32_t x = rank, y = 1;
    rankrun_request *requests[3];
    bool has_ended;
    OK(rankrun_context_start(context, broadcast_from_last, &x, &requests[0]));
    OK(rankrun_start_allreduce(context, &y, 1, RANKRUN_UINT32, RANKRUN_SUM, &requests[1]));
    OK(rankrun_context_start(context, broadcast_from_nobody, &x, &requests[2]));
    FAILS(rankrun_request_wait(requests[2], RANKRUN_FOREVER, &has_ended), RANKRUN_INVALID, "no rank");
    OK(rankrun_request_wait(requests[0], 0, NULL));
    OK(rankrun_request_wait(requests[1], 0, NULL));
    CHECK(has_ended && x == last && y == size);
    for (int i = 0; i < 3; i++) rankrun_request_free(requests[i]);

    /* An input that overlaps its output is copied only when the request before it has ended. */
    uint32_t all[MOST] = {1};
    OK(rankrun_start_allreduce(context, all, 1, RANKRUN_UINT32, RANKRUN_SUM, &requests[0]));
    OK(rankrun_allgather(context, all, all, 1, RANKRUN_UINT32));
    for (uint32_t r = 0; r < size; r++) CHECK(all[r] == size);
    rankrun_request_free(requests[0]);
}

static void check_transfers(const rankrun_context *context) {
    uint32_t next = (rank + 1) % size, previous = (rank + last) % size;
    char text[16] = "";
    rankrun_transfer *in, *out;
    rankrun_delivery delivery;
    OK(rankrun_start_recv(context, text, sizeof text, previous, 1, &in));
    FAILS(rankrun_transfer_wait(in, 0, NULL), RANKRUN_TIMEOUT, "rank");
    CHECK(rankrun_last_error_rank() == previous);
    OK(rankrun_barrier(context));
    OK(rankrun_send(context, "first", 6, next, 1));
    OK(rankrun_transfer_wait(in, RANKRUN_FOREVER, &delivery));
    CHECK(delivery.length == 6 && !strcmp(text, "first"));
    rankrun_transfer_free(in);

    OK(rankrun_start_send(context, "second", 7, next, 2, &out));
    OK(rankrun_recv(context, text, sizeof text, RANKRUN_ANY_RANK, 2, &delivery));
    CHECK(delivery.rank == previous && !strcmp(text, "second"));
    OK(rankrun_transfer_wait(out, RANKRUN_FOREVER, NULL));
    rankrun_transfer_free(out);

    OK(rankrun_start_recv(context, text, sizeof text, previous, 3, &in));
    OK(rankrun_transfer_cancel(in));
    FAILS(rankrun_transfer_wait(in, RANKRUN_FOREVER, NULL), RANKRUN_CANCELLED, "cancelled");
    rankrun_transfer_free(in);
}

static void check_failures(const rankrun_context *context, bool *is_interrupted) {
    float x = 0;
    rankrun_context *other;
    FAILS(rankrun_context_from_env(&(rankrun_options){.reserved = {1}}, &other), RANKRUN_INVALID, "reserved");
    FAILS(rankrun_barrier(NULL), RANKRUN_INVALID, "`context` is null");
    FAILS(rankrun_allreduce(context, NULL, 1, RANKRUN_FLOAT32, RANKRUN_SUM), RANKRUN_INVALID, "null");
    FAILS(rankrun_allreduce(context, &x, 1, RANKRUN_SUM, RANKRUN_FLOAT32), RANKRUN_INVALID, "order of the arguments");
    FAILS(rankrun_allgather(context, &x, &x, SIZE_MAX / 2, RANKRUN_FLOAT32), RANKRUN_INVALID, "larger than memory");

    /* One rank's mistake does not leave the others waiting. */
    OK(rankrun_context_duplicate(context, &other));
    CHECK(rankrun_allreduce(other, rank ? &x : NULL, 1, RANKRUN_FLOAT32, RANKRUN_SUM) == (rank ? RANKRUN_MISMATCH : RANKRUN_INVALID));
    rankrun_context_free(other);

    OK(rankrun_context_duplicate(context, &other));
    if (rank == last) OK(rankrun_context_abort(other));
    FAILS(rankrun_barrier(other), RANKRUN_ABORTED, "aborted");
    CHECK(rankrun_last_error_rank() == last);
    rankrun_context_free(other);

    OK(rankrun_context_with_timeout(context, 0.001, &other));
    FAILS(rankrun_recv(other, &x, sizeof x, RANKRUN_ANY_RANK, 9, NULL), RANKRUN_TIMEOUT, "timed out");
    rankrun_context_free(other);
    *is_interrupted = true;
    FAILS(rankrun_recv(context, &x, sizeof x, RANKRUN_ANY_RANK, 9, NULL), RANKRUN_INTERRUPTED, "interrupted");
    *is_interrupted = false;
    OK(rankrun_barrier(context));
}

/* A signal that the program blocks stays pending. On a thread of the library's it would end the process. */
static void check_signals(void) {
    sigset_t set;
    int got;
    sigemptyset(&set), sigaddset(&set, SIGUSR1);
    CHECK(!sigprocmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGUSR1) && !sigwait(&set, &got));
}

static bool flag(void *user) { return *(bool *)user; }

int main(void) {
    check_stores();
    bool is_interrupted = false;
    rankrun_context *context;
    OK(rankrun_context_from_env(&(rankrun_options){.timeout = 120, .interrupt = flag, .user = &is_interrupted}, &context));
    CHECK(rankrun_context_rank(context) == rank && rankrun_context_size(context) == size && *rankrun_version());
    check_reductions(context);
    check_collectives(context);
    check_background(context);
    check_transfers(context);
    check_signals();
    check_failures(context, &is_interrupted);
    rankrun_context_free(context);
    puts("context ok");
}
