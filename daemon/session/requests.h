/* A client's numbered requests: each starts once, in order, whatever order they arrive in.
 *
 * Pipelined requests start as soon as their turn comes, and the client's lane keeps them in order.
 * Any other is a barrier: it waits for the earlier ones to finish and holds up the later ones, so
 * its handler has the client to itself. What a request means is up to daemon/handlers. */
#ifndef DECODED_DAEMON_SESSION_REQUESTS_H
#define DECODED_DAEMON_SESSION_REQUESTS_H

#include "daemon/device/scheduler.h"
#include "daemon/memory/buffers.h"
#include "daemon/memory/staging.h"
#include "daemon/net/transport.h"
#include "daemon/session/progress.h"
#include "daemon/session/window.h"

typedef struct request request;

/* Either finishes the request, by returning, or calls one of the functions that defer it and
 * returns DCD_OK. DCD_BUSY means that there is no room yet: the handler runs again when there may
 * be room. */
typedef dcd_code request_handler(request *r, dcd_error *error);

typedef enum request_order {
    PIPELINED,
    /* Starts as pipelined work does, but is done on the loop and uses none of the client's buffers.
     * So it also runs behind work that a crash has cut off. */
    IMMEDIATE,
    BARRIER,
    /* A barrier that is answered once the memory that it let go of is back. The client may then
     * count on the room, or reuse what it had imported. Its handler names the client's account as
     * the `releaser` of what it lets go. */
    FREEING
} request_order;

typedef struct request_type {
    const char *name;
    const char *fields;
    request_order order;
    request_handler *start;
} request_type;

#define NOT_DRAINING UINT64_MAX

/* What all clients' queues share. */
typedef struct dispatcher {
    const config *settings;
    uv_loop_t *loop;
    scheduler *scheduler;
    staging *staging;
    const request_type *types;       /* ends with one that has no name */
    const struct services *services; /* for the handlers */
    uint64_t starts_before_ns;       /* later arrivals wait for good; or NOT_DRAINING */

    uint64_t active;            /* requests that have started and not finished */
    counter errors[CODE_COUNT]; /* replies and failed rings, by code */
} dispatcher;

/* One client's requests. Set the fields up to `settle`, and call queue_open. Before the first
 * request, call queue_start_at. */
typedef struct request_queue {
    dispatcher *dispatcher;
    struct client *client;
    lane *lane;
    account *account;
    usage *usage;
    uint64_t *started_before;              /* in the ledger: the number that is next to start */
    void (*settle)(struct client *client); /* a request has finished; may free the queue */

    progress *progress;
    window window;
    staging_user staging;
    uint64_t waiting, active; /* requests before and after their start */
    uint64_t queued_bytes;
    uint64_t gap_since_ns;
    bool at_barrier, pumping, closed;
    request *freeing; /* answered once no slab of the account's is being released */
} request_queue;

struct request {
    struct client *client;
    const struct services *services;
    request_queue *queue;
    uint64_t seq, arrived_ns;
    exchange *exchange;
    nng_msg *bytes;
    wire_message message;
    const wire_value *fields; /* only until the handler returns */
    const request_type *type; /* NULL if unknown */
    wire_writer reply;
    bool deferred;

    /* What a handler may hold; all is released with the request. */
    pin_list pins;
    staging_room room;
    void *state;
    void (*free_state)(request *r);

    job job;
    uv_work_t work;
    request_handler *in_background, *then;
};

/* ---- For handlers ---- */

/* Each defers the request. When `r->job` or `in_background` (on a worker) is done, `then` runs on
 * the loop with its outcome in `r->job.error`, and what it returns finishes the request, unless
 * it defers it again. */
void request_submit(request *r, job_kind kind, request_handler *then);
void request_in_background(request *r, request_handler *in_background, request_handler *then);
/* The outcome of the deferred part, copied to `error`. */
dcd_code request_outcome(request *r, dcd_error *error);
/* For a request deferred by hand, by setting `deferred`. May free the client. */
void request_finish(request *r, dcd_code code, const dcd_error *error);
/* The same with the result of `then`, and for a FREEING request once its memory is back. */
void request_resume(request *r);

/* From `deadline_us` into the job, and from the job into `queue_ns` and `gpu_ns`. */
dcd_code request_read_deadline(request *r, dcd_error *error);
void request_put_times(request *r);

/* ---- For the queue's client ---- */

/* False if memory ran out. */
bool queue_open(request_queue *q);
/* With the number of the first request that it will start. */
void queue_start_at(request_queue *q, progress *p, uint64_t seq);
/* Takes a message of that number and type. On DCD_OK the exchange is dealt with, and `*bytes` is
 * NULL if the queue took them and `message`. */
dcd_code queue_admit(request_queue *q, uint64_t seq, wire_bytes type, exchange *x, nng_msg **bytes,
                     const wire_message *message, dcd_error *error);
/* Goes on with whatever can. If it returns false it has finished a request and so called `settle`,
 * and the queue may be gone. */
bool queue_continue(request_queue *q);
/* Gives up on a number that has been missing for --gap-ms. */
void queue_check_gap(request_queue *q, uint64_t now);
/* Fails the requests that wait, and starts no more. */
void queue_close(request_queue *q, const dcd_error *error);
void queue_destroy(request_queue *q);

static inline uint64_t queue_bytes_limit(const config *settings) {
    return 4 * settings->max_message;
}

#endif
