/* rankrun: stores, collectives, messages and checkpoint hooks for the ranks of a job.
 *
 *     cc program.c $(pkg-config --cflags --libs rankrun)
 *
 * - A call that can fail returns a rankrun_status, and stores its results only if that is RANKRUN_OK.
 * - A pointer is valid for what the call does with it, and is not used afterwards unless the call says so. A null
 *   one gives RANKRUN_INVALID, except with a count of 0 and where a comment allows it. Freeing null does nothing.
 * - Any thread may use any handle, until one frees it.
 * - A callback must return: no longjmp, no exception. What it is given lasts until then.
 *
 * This file is made from bindings/c/src, by `RANKRUN_BLESS=1 cargo test -p rankrun-c`.
 */

#ifndef RANKRUN_H
#define RANKRUN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A timeout that never comes. Timeouts are in seconds, and any negative one means this.
#define RANKRUN_FOREVER -1.0

// In place of a sender's rank: whichever sends first.
#define RANKRUN_ANY_RANK 4294967295

// What came of a call. Unless it is RANKRUN_OK, rankrun_last_error() says why.
typedef enum {
    // All went well.
    RANKRUN_OK = 0,
    // An argument makes no sense, or passes a limit.
    RANKRUN_INVALID = 1,
    // The time ran out.
    RANKRUN_TIMEOUT = 2,
    // A rank has ended, or cannot be reached.
    RANKRUN_LOST = 3,
    // Ranks made different calls.
    RANKRUN_MISMATCH = 4,
    // A rank aborted the context.
    RANKRUN_ABORTED = 5,
    // The send or receive was cancelled.
    RANKRUN_CANCELLED = 6,
    // The program's interrupt hook ended the wait.
    RANKRUN_INTERRUPTED = 7,
    // The key has no value, or nothing has that id.
    RANKRUN_NOT_FOUND = 8,
    // A hook failed after a snapshot, or a request's work did by itself.
    RANKRUN_HOOK_FAILED = 9,
    // A store, the job's daemon or the operating system failed.
    RANKRUN_SYSTEM = 10,
    // The library has a bug. Do not use the handle again.
    RANKRUN_INTERNAL = 11,
} rankrun_status;

// What a job's snapshots hold.
typedef enum {
    // The job has no --checkpoint-dir.
    RANKRUN_CHECKPOINT_NONE = 0,
    // Memory images, taken from outside.
    RANKRUN_CHECKPOINT_IMAGE = 1,
    // What the ranks write; see rankrun_job_on_save().
    RANKRUN_CHECKPOINT_APP = 2,
} rankrun_checkpoint_mode;

// What has become of the job after a snapshot.
typedef enum {
    // No hooks were run at this safe point.
    RANKRUN_NO_SNAPSHOT = 0,
    // It goes on. That is so after a snapshot that failed, too.
    RANKRUN_CONTINUED = 1,
    // It is saved, and this process is killed once its hooks return.
    RANKRUN_STOPPING = 2,
    // It was restored from memory images.
    RANKRUN_RESTARTED = 3,
} rankrun_sequel;

// A group of ranks, with its own order of collectives and its own tags. Collectives on one context are for one thread
// at a time. Once one has failed, the context is broken on all ranks.
typedef struct rankrun_context rankrun_context;

// A process's part in a job, as one of its ranks or as a tool.
typedef struct rankrun_job rankrun_job;

// A posted receive.
typedef struct rankrun_receiver rankrun_receiver;

// Work that was started in the background.
typedef struct rankrun_request rankrun_request;

// A message that may still be waiting for its receiver to catch up.
typedef struct rankrun_sending rankrun_sending;

// A critical section.
typedef struct rankrun_stall rankrun_stall;

// A place where processes leave small values for each other. Keys are UTF-8 of up to 1 KiB; values have up to 4 MiB.
typedef struct rankrun_store rankrun_store;

// A send or receive that is under way. Its buffer is the library's until it has ended or is freed.
typedef struct rankrun_transfer rankrun_transfer;

// Bytes that the library has allocated. Give `data` to free(). A zero follows them, so text is a C string.
typedef struct {
    // Never null.
    char *data;
    // Without the zero.
    size_t length;
} rankrun_bytes;

// A function that says whether to end a wait. It is asked about every 50 ms, on the thread that waits.
typedef bool (*rankrun_interrupt)(void *user);

// The settings of a context, and of those made from it. A field that is 0 or null has its default.
typedef struct {
    // How long a wait may last while nothing arrives. Default: 30 seconds.
    double timeout;
    // The interface or address at which other hosts reach this rank. Default: RANKRUN_DEVICE, or else all.
    const char *device;
    // The size of RANKRUN_BCUBE's groups. All ranks must agree. Default: 2.
    size_t base;
    // Ranks of one host share memory only if this is equal.
    size_t memory_domain;
    // The most bytes that are kept for receives that have not been posted. Default: 1 GiB.
    size_t backlog;
    // Ends a wait early, with RANKRUN_INTERRUPTED.
    rankrun_interrupt interrupt;
    // For `interrupt`.
    void *user;
    // Whether two ranks connect only when they first talk. All ranks must agree.
    bool lazy;
    // Room for later settings. It must be 0.
    size_t reserved[6];
} rankrun_options;

// Collectives for the background, on the handle that is given. It returns the status of the one that failed, if any.
typedef int (*rankrun_work)(const rankrun_context *context, void *user);

// The type of an array's elements: RANKRUN_INT8 to RANKRUN_FLOAT64.
typedef int rankrun_type;

// How elements are combined: RANKRUN_SUM to RANKRUN_XOR. Integers wrap. The last three are bitwise.
typedef int rankrun_op;

// A way to do an allreduce: RANKRUN_AUTO to RANKRUN_TWO_LEVEL.
typedef int rankrun_algorithm;

// A program's own operation, which leaves its result in `left`. It must be associative, but need not commute. It gets
// runs of `count` elements from anywhere in the arrays, on any thread that waits, and must not call the library.
typedef void (*rankrun_combine)(void *left, const void *right, size_t count, void *user);

// A message that has been received, or sent.
typedef struct {
    // The rank at the other end.
    uint32_t rank;
    // Its bytes, which may be fewer than the receiver had room for.
    size_t length;
} rankrun_delivery;

// What is known of a job now.
typedef struct {
    // How many hosts it runs on.
    uint32_t hosts;
    // How often it has been restarted, resumed, moved or recovered.
    uint32_t restarts;
    // How it is saved.
    rankrun_checkpoint_mode checkpoint_mode;
    // Whether rankrun started it, so that it is not this program by itself.
    bool is_launched;
} rankrun_facts;

// One of the buffers that make up a message.
typedef struct {
    // Its start.
    const void *data;
    // Its bytes.
    size_t length;
} rankrun_part;

// What one rank has sent another. A value that Rust or Python sent is MessagePack.
typedef struct {
    // The sender's rank, or a tool's number.
    uint32_t source;
    // Its tag.
    uint32_t tag;
    // Its bytes, which are the receiver's to free.
    rankrun_bytes bytes;
} rankrun_message;

// Runs before a snapshot. Like every hook it returns null, or else why it failed, in words that the library copies.
typedef const char *(*rankrun_before_hook)(void *user);

// Where a restored rank finds itself.
typedef struct {
    // The host's name.
    const char *host;
    // What a new rank would get here, as NAME=VALUE, and then null. The process's own variables are as they were saved.
    const char *const *environment;
} rankrun_restart;

// Runs after a snapshot. `restart` is null unless `sequel` is RANKRUN_RESTARTED.
typedef const char *(*rankrun_after_hook)(rankrun_sequel sequel, const rankrun_restart *restart, void *user);

// Writes this rank's state into `directory`, which is empty.
typedef const char *(*rankrun_save_hook)(const char *directory, void *user);

// A rank that has failed, or the ranks of a host that is lost.
typedef struct {
    // The ranks.
    const uint32_t *ranks;
    // How many they are.
    size_t count;
    // Where they ran.
    const char *host;
    // All of this in words.
    const char *message;
    // Whether it is the host that is lost.
    bool is_host;
} rankrun_loss;

// Hears of a loss.
typedef void (*rankrun_loss_handler)(const rankrun_loss *loss, void *user);

#define RANKRUN_INT8 1

#define RANKRUN_INT16 2

#define RANKRUN_INT32 3

#define RANKRUN_INT64 4

#define RANKRUN_UINT8 5

#define RANKRUN_UINT16 6

#define RANKRUN_UINT32 7

#define RANKRUN_UINT64 8

#define RANKRUN_FLOAT16 9

#define RANKRUN_BFLOAT16 10

#define RANKRUN_FLOAT32 11

#define RANKRUN_FLOAT64 12

#define RANKRUN_SUM 101

#define RANKRUN_PRODUCT 102

#define RANKRUN_MIN 103

#define RANKRUN_MAX 104

#define RANKRUN_AVERAGE 105

#define RANKRUN_AND 106

#define RANKRUN_OR 107

#define RANKRUN_XOR 108

#define RANKRUN_AUTO 201

#define RANKRUN_RECURSIVE_DOUBLING 202

#define RANKRUN_RING 203

#define RANKRUN_HALVING_DOUBLING 204

#define RANKRUN_BCUBE 205

#define RANKRUN_TWO_LEVEL 206

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, in words for the user. Valid until its next failure.
const char *rankrun_last_error(void);

// The first rank that this thread's last failure is about, or -1.
int64_t rankrun_last_error_rank(void);

// The library's version, such as "0.1.0".
const char *rankrun_version(void);

// Opens file:///DIRECTORY, tcp://HOST:PORT, redis://HOST, memory: or rankrun:, and waits up to `timeout` for its
// server.
rankrun_status rankrun_store_open(const char *url, double timeout, rankrun_store **store);

// Meets the job's other ranks, under any launcher that sets RANK and its like. Every rank calls this. The store
// starts empty. `rank` and `size` may be null.
rankrun_status rankrun_store_from_env(double timeout, uint32_t *rank, uint32_t *size, rankrun_store **store);

// The keys of `store` that begin with `prefix` and a slash, as a store of their own. Either may be freed first.
rankrun_status rankrun_store_prefixed(const rankrun_store *store, const char *prefix, rankrun_store **part);

// Gives `key` a value, in place of any that it had.
rankrun_status rankrun_store_set(const rankrun_store *store, const char *key, const void *value, size_t length);

// The value of `key`, or RANKRUN_NOT_FOUND.
rankrun_status rankrun_store_get(const rankrun_store *store, const char *key, rankrun_bytes *value);

// The value of `key`, as soon as it has one.
rankrun_status rankrun_store_wait(const rankrun_store *store, const char *key, double timeout, rankrun_bytes *value);

// Frees a store. The process that serves a TCP store waits here, up to ten seconds, while others use it.
void rankrun_store_free(rankrun_store *store);

// A context of all the job's ranks, under any launcher that sets RANK and its like. `options` may be null.
rankrun_status rankrun_context_from_env(const rankrun_options *options, rankrun_context **context);

// Meets the other ranks at `store`, which is not needed afterwards, and connects to them. `options` may be null.
rankrun_status rankrun_context_new(uint32_t rank,
                                   uint32_t size,
                                   const rankrun_store *store,
                                   const rankrun_options *options,
                                   rankrun_context **context);

// A new context of the same ranks. It is a collective.
rankrun_status rankrun_context_duplicate(const rankrun_context *context, rankrun_context **duplicate);

// A new context of the ranks that give the same `color`, in the order of their `key` and then of their ranks. It is a
// collective. A rank with a negative color gets null.
rankrun_status rankrun_context_split(const rankrun_context *context,
                                     int64_t color,
                                     int64_t key,
                                     rankrun_context **part);

// Another handle to the same context, with another timeout.
rankrun_status rankrun_context_with_timeout(const rankrun_context *context, double timeout, rankrun_context **other);

// Frees a handle. The links close with the last context that shares them.
void rankrun_context_free(rankrun_context *context);

// This rank, from 0.
uint32_t rankrun_context_rank(const rankrun_context *context);

// The number of ranks.
uint32_t rankrun_context_size(const rankrun_context *context);

// The number of hosts: of sets of ranks that share memory.
uint32_t rankrun_context_hosts(const rankrun_context *context);

// Whether `rank` is on this rank's host.
bool rankrun_context_is_local(const rankrun_context *context, uint32_t rank);

// Breaks the context, from any thread. Its waits and later calls give RANKRUN_ABORTED on every rank.
rankrun_status rankrun_context_abort(const rankrun_context *context);

// Runs `work` on a thread of the library's. Its collectives take their place in the context's order now: after all
// that was started earlier, and before any later collective. Its buffers must last until it has ended.
rankrun_status rankrun_context_start(const rankrun_context *context,
                                     rankrun_work work,
                                     void *user,
                                     rankrun_request **request);

// Waits until the work has ended, and gives its status. With a timeout of 0, it tests. If `has_ended`, which may be
// null, comes back false, the status is the wait's own and the work goes on.
rankrun_status rankrun_request_wait(const rankrun_request *request, double timeout, bool *has_ended);

// Frees the handle. The work goes on.
void rankrun_request_free(rankrun_request *request);

// Waits until every rank has called it.
//
// This and the following are collectives: all ranks make the same calls in the same order. Counts are in elements,
// and `counts` has one for each rank. An input may overlap its output, at the cost of a copy.
rankrun_status rankrun_barrier(const rankrun_context *context);

// Replaces `data` with the combination of all ranks'. Every rank gets the same bits.
rankrun_status rankrun_allreduce(const rankrun_context *context,
                                 void *data,
                                 size_t count,
                                 rankrun_type type,
                                 rankrun_op op);

// The same, with a chosen algorithm.
rankrun_status rankrun_allreduce_with(const rankrun_context *context,
                                      void *data,
                                      size_t count,
                                      rankrun_type type,
                                      rankrun_op op,
                                      rankrun_algorithm algorithm);

// The same, with the program's own operation.
rankrun_status rankrun_allreduce_custom(const rankrun_context *context,
                                        void *data,
                                        size_t count,
                                        rankrun_type type,
                                        rankrun_combine combine,
                                        void *user);

// Starts an allreduce in the background. `data` is the library's until the request has ended. For the other
// collectives, see rankrun_context_start().
rankrun_status rankrun_start_allreduce(const rankrun_context *context,
                                       void *data,
                                       size_t count,
                                       rankrun_type type,
                                       rankrun_op op,
                                       rankrun_request **request);

// Replaces the root's `data` with the combination of all ranks'. The others' stays as it is.
rankrun_status rankrun_reduce(const rankrun_context *context,
                              void *data,
                              size_t count,
                              rankrun_type type,
                              rankrun_op op,
                              uint32_t root);

// Combines all ranks' `input`, and gives each rank its share of the result, of `count` elements.
rankrun_status rankrun_reduce_scatter(const rankrun_context *context,
                                      const void *input,
                                      void *output,
                                      size_t count,
                                      rankrun_type type,
                                      rankrun_op op);

// The same, with `counts[rank]` elements in each share.
rankrun_status rankrun_reduce_scatterv(const rankrun_context *context,
                                       const void *input,
                                       void *output,
                                       const size_t *counts,
                                       rankrun_type type,
                                       rankrun_op op);

// Copies the root's `data` to every other rank's.
rankrun_status rankrun_broadcast(const rankrun_context *context,
                                 void *data,
                                 size_t count,
                                 rankrun_type type,
                                 uint32_t root);

// Fills `output` with all ranks' `input`, of `count` elements each, in their order.
rankrun_status rankrun_allgather(const rankrun_context *context,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 rankrun_type type);

// The same, with `counts[rank]` elements from each.
rankrun_status rankrun_allgatherv(const rankrun_context *context,
                                  const void *input,
                                  void *output,
                                  const size_t *counts,
                                  rankrun_type type);

// Fills the root's `output` with all ranks' `input`, of `count` elements each. The others' `output` may be null.
rankrun_status rankrun_gather(const rankrun_context *context,
                              const void *input,
                              void *output,
                              size_t count,
                              rankrun_type type,
                              uint32_t root);

// Gives each rank its share of the root's `input`, of `count` elements. The others' `input` may be null.
rankrun_status rankrun_scatter(const rankrun_context *context,
                               const void *input,
                               void *output,
                               size_t count,
                               rankrun_type type,
                               uint32_t root);

// Sends each rank its share of `input`, of `count` elements, and fills `output` with theirs.
rankrun_status rankrun_alltoall(const rankrun_context *context,
                                const void *input,
                                void *output,
                                size_t count,
                                rankrun_type type);

// The same, with `input_counts[rank]` elements to each rank and `output_counts[rank]` from it.
rankrun_status rankrun_alltoallv(const rankrun_context *context,
                                 const void *input,
                                 const size_t *input_counts,
                                 void *output,
                                 const size_t *output_counts,
                                 rankrun_type type);

// Sends to another rank, and returns once `data` may be reused. Messages of one sender and tag arrive in order. They
// are independent of collectives, and a timeout leaves the context usable.
rankrun_status rankrun_send(const rankrun_context *context, const void *data, size_t length, uint32_t to, uint64_t tag);

// Waits for a message with this tag, from one rank or RANKRUN_ANY_RANK. `delivery` may be null.
rankrun_status rankrun_recv(const rankrun_context *context,
                            void *data,
                            size_t capacity,
                            uint32_t from,
                            uint64_t tag,
                            rankrun_delivery *delivery);

// Starts a send, which advances without the caller.
rankrun_status rankrun_start_send(const rankrun_context *context,
                                  const void *data,
                                  size_t length,
                                  uint32_t to,
                                  uint64_t tag,
                                  rankrun_transfer **transfer);

// Starts a receive, which advances without the caller.
rankrun_status rankrun_start_recv(const rankrun_context *context,
                                  void *data,
                                  size_t capacity,
                                  uint32_t from,
                                  uint64_t tag,
                                  rankrun_transfer **transfer);

// Waits for a transfer. With a timeout of 0, it tests. After a timeout it is still under way. `delivery` may be null.
rankrun_status rankrun_transfer_wait(const rankrun_transfer *transfer, double timeout, rankrun_delivery *delivery);

// Stops a transfer that has not ended, also while another thread waits for it. No message is torn.
rankrun_status rankrun_transfer_cancel(const rankrun_transfer *transfer);

// Cancels a transfer that has not ended, and frees it.
void rankrun_transfer_free(rankrun_transfer *transfer);

// The job that this process is a rank of. Outside rankrun, that is a job of one rank. All handles that this gives
// stand for the same job, which goes on when they are freed.
rankrun_status rankrun_job_current(rankrun_job **job);

// Attaches to a running job as a tool, by the URI of one of its ranks, and gives that `rank` unless it is null.
// The tool runs as the job's user, on one of its hosts or its launcher's.
rankrun_status rankrun_job_attach(const char *uri, uint32_t *rank, rankrun_job **job);

// Frees a handle. A tool leaves its job.
void rankrun_job_free(rankrun_job *job);

// This process's rank, from 0. A tool has a number of 2^31 or more.
uint32_t rankrun_job_rank(const rankrun_job *job);

// How many ranks the job has.
uint32_t rankrun_job_size(const rankrun_job *job);

// What else is known of the job.
rankrun_status rankrun_job_facts(const rankrun_job *job, rankrun_facts *facts);

// The job's id, as `rankrun ps` shows it.
rankrun_status rankrun_job_id(const rankrun_job *job, rankrun_bytes *id);

// The name of one of the job's hosts, which count from 0.
rankrun_status rankrun_job_host(const rankrun_job *job, uint32_t index, rankrun_bytes *name);

// The name of the host that `rank` runs on now.
rankrun_status rankrun_job_host_of(const rankrun_job *job, uint32_t rank, rankrun_bytes *name);

// The contact URI of `rank`, for rankrun_job_attach(). It holds no secret.
rankrun_status rankrun_job_uri(const rankrun_job *job, uint32_t rank, rankrun_bytes *uri);

// Lets `interrupt` end the job's waits with RANKRUN_INTERRUPTED. It replaces an earlier one; null removes that.
rankrun_status rankrun_job_set_interrupt(const rankrun_job *job, rankrun_interrupt interrupt, void *user);

// Gives a key of this rank's a value. It stays until the job ends, also once this rank has.
rankrun_status rankrun_job_put(const rankrun_job *job, const char *key, const void *value, size_t length);

// Waits until the `count` ranks in `ranks`, or with null all ranks, have called this with the same ones. With
// `collect`, their values are brought to every member's host at once; without, each get fetches its own.
rankrun_status rankrun_job_fence(const rankrun_job *job,
                                 const uint32_t *ranks,
                                 size_t count,
                                 bool collect,
                                 double timeout);

// The value of a key of `rank`, as soon as it has one. It is no older than the last fence with that rank.
rankrun_status rankrun_job_get(const rankrun_job *job,
                               uint32_t rank,
                               const char *key,
                               double timeout,
                               rankrun_bytes *value);

// The same, or RANKRUN_NOT_FOUND if it has no value yet.
rankrun_status rankrun_job_try_get(const rankrun_job *job, uint32_t rank, const char *key, rankrun_bytes *value);

// Sends up to 64 MiB to a rank, which may be this one. It waits only while the receiver has 1 MiB of this rank's
// messages unread. Messages from one rank to another arrive in order.
rankrun_status rankrun_job_send(const rankrun_job *job, uint32_t to, uint32_t tag, const void *data, size_t length);

// Sends `count` buffers as one message. If it fails, after `timeout` too, nothing was sent.
rankrun_status rankrun_job_send_parts(const rankrun_job *job,
                                      uint32_t to,
                                      uint32_t tag,
                                      const rankrun_part *parts,
                                      size_t count,
                                      double timeout);

// Sends a copy of `count` buffers without waiting for the receiver, unless 64 MiB of such messages wait already.
// `sending` may be null. A message that has not left when the program exits is lost.
rankrun_status rankrun_job_start_send(const rankrun_job *job,
                                      uint32_t to,
                                      uint32_t tag,
                                      const rankrun_part *parts,
                                      size_t count,
                                      rankrun_sending **sending);

// Waits until the message has left this process. With a timeout of 0, it tests. After a timeout it is still to be sent.
rankrun_status rankrun_sending_wait(const rankrun_sending *sending, double timeout);

// Frees the handle. The message is not taken back.
void rankrun_sending_free(rankrun_sending *sending);

// Sends to every other rank that lives. They receive it as any other message.
rankrun_status rankrun_job_broadcast(const rankrun_job *job, uint32_t tag, const void *data, size_t length);

// The oldest message with this tag, from one rank or RANKRUN_ANY_RANK. What a rank sent before it ended is still
// received; after that the call gives RANKRUN_LOST. A receive from any rank does so once for each lost rank and tag,
// and every time once no sender is left.
rankrun_status rankrun_job_recv(const rankrun_job *job,
                                uint32_t from,
                                uint32_t tag,
                                double timeout,
                                rankrun_message *message);

// Posts a receive for one message. Receives are served in the order in which they were posted.
rankrun_status rankrun_job_start_recv(const rankrun_job *job, uint32_t from, uint32_t tag, rankrun_receiver **receiver);

// Posts a receive that persists: it claims every such message until it is cancelled.
rankrun_status rankrun_job_listen(const rankrun_job *job, uint32_t from, uint32_t tag, rankrun_receiver **receiver);

// Waits for the receive's next message. With a timeout of 0, it tests. After a failure it is still posted.
rankrun_status rankrun_receiver_wait(const rankrun_receiver *receiver, double timeout, rankrun_message *message);

// Ends the receive, also while another thread waits for it. A message that it had claimed is there for the next one.
rankrun_status rankrun_receiver_cancel(const rankrun_receiver *receiver);

// Cancels the receive, and frees it.
void rankrun_receiver_free(rankrun_receiver *receiver);

// Makes a round trip to a rank's library, which answers whatever its program is doing. `seconds` may be null.
rankrun_status rankrun_job_ping(const rankrun_job *job, uint32_t rank, double timeout, double *seconds);

// Puts a layer on top of the chain of hooks. Before a snapshot the layers are told from the top down, and afterwards
// from the bottom up. If `before` fails, so does the snapshot, and the job runs on. Hooks may send, receive and use
// MPI. `before`, `after` and `id` may be null.
rankrun_status rankrun_job_add_hooks(const rankrun_job *job,
                                     rankrun_before_hook before,
                                     rankrun_after_hook after,
                                     void *user,
                                     uint64_t *id);

// Takes a layer out of the chain. If its `before` has run, its `after` still will.
rankrun_status rankrun_job_remove_hooks(const rankrun_job *job, uint64_t id);

// Says how this rank saves itself under --checkpoint-mode app. `save` runs before any layer's hook, and replaces an
// earlier one. A job that stops does not flush stdio, so `save` is the place for that.
rankrun_status rankrun_job_on_save(const rankrun_job *job, rankrun_save_hook save, void *user);

// The same, but all ranks write to one directory, and each finds all of it after a restart. The job may then be
// restarted with another number of ranks.
rankrun_status rankrun_job_on_save_shared(const rankrun_job *job, rankrun_save_hook save, void *user);

// The directory with what this rank saved, or RANKRUN_NOT_FOUND if the job was not started from such a snapshot.
rankrun_status rankrun_job_restored_from(const rankrun_job *job, rankrun_bytes *directory);

// Lets a snapshot happen here, and runs the hooks if one does. With none wanted it costs a few nanoseconds. All ranks
// stop at the same safe point, counted by calls. Under --checkpoint-mode app, no message of MPI's or of a context may
// be in flight here. It does not return in a job that stops. `sequel` may be null.
rankrun_status rankrun_job_safe_point(const rankrun_job *job, rankrun_sequel *sequel);

// Has this rank's hooks run on a thread of the library's, at any moment outside a critical section. It then needs no
// safe points. Add the hooks first.
rankrun_status rankrun_job_run_hooks_on_thread(const rankrun_job *job);

// Begins a critical section, during which no snapshot is taken. Sections may nest and overlap.
rankrun_status rankrun_job_stall(const rankrun_job *job, rankrun_stall **stall);

// Ends a critical section.
void rankrun_stall_free(rankrun_stall *stall);

// Turns snapshots of the whole job off, or on again. While any rank has them off, a request fails at once.
rankrun_status rankrun_job_allow_snapshots(const rankrun_job *job, bool are_allowed);

// Asks for a snapshot, after which the job goes on. It is taken at this rank's next safe point, unless others are
// past that one.
rankrun_status rankrun_job_request_snapshot(const rankrun_job *job);

// Has `handler` called once for each loss, those before this call too. Handlers run one at a time, on a thread of the
// library's, and may use the job. Only a job with --keep-going outlives a loss. `id` may be null.
rankrun_status rankrun_job_on_loss(const rankrun_job *job, rankrun_loss_handler handler, void *user, uint64_t *id);

// Removes a handler. A call of it that has begun runs to its end.
rankrun_status rankrun_job_remove_handler(const rankrun_job *job, uint64_t id);

// Calls `handler` here and now for each loss so far, oldest first.
rankrun_status rankrun_job_losses(const rankrun_job *job, rankrun_loss_handler handler, void *user);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RANKRUN_H */
