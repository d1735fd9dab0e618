/* A client's numbered requests: each starts once, in order, whatever order they arrive in.
 *
 * Pipelined requests start as soon as their turn comes, and the client's lane keeps them in order.
 * Any other is a barrier: it waits for the earlier ones to finish and holds up the later ones, so
 * its handler has the client to itself. */
#ifndef DECODED_DAEMON_SESSION_REQUESTS_H
#define DECODED_DAEMON_SESSION_REQUESTS_H

#include "daemon/memory/buffers.h"
#include "daemon/session/clients.h"

typedef struct request request;

/* Either finishes the request, by returning, or calls one of the functions that defer it and
 * returns DCD_OK. DCD_BUSY means that there is no room yet: the handler runs again when there may
 * be room. */
typedef dcd_code request_handler(request *r, dcd_error *error);

struct request {
    client *client;
    uint64_t seq, arrived_ns;
    exchange *exchange;
    nng_msg *bytes;
    wire_message message;
    const wire_value *fields;        /* only until the handler returns */
    const struct request_type *type; /* NULL if unknown */
    wire_writer reply;
    bool deferred;

    /* What a handler may hold; all is released with the request. */
    pin_list pins;
    uint64_t staged_at, staged_bytes;
    void *state;
    void (*free_state)(request *r);

    job job;
    uv_work_t work;
    request_handler *in_background, *then;
};

/* The transport's handler. */
void requests_receive(void *context, exchange *x, nng_msg *bytes);

/* Each defers the request. When `r->job` or `in_background` (on a worker) is done, `then` runs on
 * the loop with its outcome in `r->job.error`, and what it returns finishes the request. */
void request_submit(request *r, job_kind kind, request_handler *then);
void request_in_background(request *r, request_handler *in_background, request_handler *then);
/* The outcome of the deferred part, copied to `error`. */
dcd_code request_outcome(request *r, dcd_error *error);
/* For a request deferred by hand. May free the client. */
void request_finish(request *r, dcd_code code, const dcd_error *error);

/* From `deadline_us` into the job, and from the job into `queue_ns` and `gpu_ns`. */
dcd_code request_read_deadline(request *r, dcd_error *error);
void request_put_times(request *r);
/* `unsupported` over TCP. */
dcd_code request_must_be_local(const request *r, const char *what, dcd_error *error);

/* Starts whatever can start. */
void requests_pump(client *c);
void requests_check_gap(client *c, uint64_t now);
void requests_fail_waiting(client *c, const dcd_error *error);
void requests_forget_client(client *c);

/* Limits that follow from --max-message. */
static inline uint64_t queue_bytes_limit(const engine *e) { return 4 * e->settings.max_message; }
static inline uint64_t reply_cache_limit(const engine *e) { return 2 * e->settings.max_message; }
static inline uint64_t inline_bytes_limit(const engine *e) {
    return e->settings.max_message - (64 << 10);
}

/* ---- request_types.c ---- */

typedef enum request_order {
    PIPELINED,
    BARRIER,
    /* A barrier that is answered once the memory that it let go of is back. The client may then
     * count on the room, or reuse what it had imported. */
    FREEING
} request_order;

typedef struct request_type {
    const char *name;
    const char *fields;
    request_order order;
    request_handler *start;
} request_type;

/* NULL if there is none. */
const request_type *request_type_named(wire_bytes name);

request_handler handle_alloc, handle_import, handle_free;
request_handler handle_call, handle_calls, handle_run, handle_write, handle_read;
request_handler handle_prepare, handle_release;
request_handler handle_publish, handle_lookup, handle_list, handle_remove;
request_handler handle_doorbell, handle_close_doorbell;

#endif
