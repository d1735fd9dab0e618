#include "daemon/session/requests.h"

#include "daemon/workers.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of one client. More would not keep the GPU any busier, but would hold staging that others need,
 * and would all have to finish before a restart. */
enum { MAX_STARTED_REQUESTS = 8 };

static void release_holdings(request *r) {
    if (r->state) r->free_state(r);
    r->state = NULL;
    pins_release(&r->pins, NULL);
    staging_release(&r->room);
}

/* Answers and frees a request, started or not. */
static void answer(request *r, dcd_code code, const dcd_error *error) {
    request_queue *q = r->queue;
    if (code != DCD_OK) count_up(&q->usage->errors[code], 1);
    count_up(&q->dispatcher->errors[code], 1);
    if (r->seq > q->progress->answered) q->progress->answered = r->seq;
    wire_put_outcome(&r->reply, code, error);
    const bool whole = wire_finish(&r->reply, NULL) == DCD_OK;
    if (r->exchange && whole)
        exchange_reply(r->exchange, r->reply.buffer.data, r->reply.buffer.size);
    else if (r->exchange)
        exchange_answer(r->exchange, NULL, DCD_OUTCOME_UNKNOWN, NULL);
    window_answered(&q->window, r->seq, whole ? &r->reply : NULL);
    q->progress->oldest = q->window.oldest_seq;
    q->queued_bytes -= nng_msg_len(r->bytes);

    release_holdings(r);
    wire_discard(&r->reply);
    wire_release(&r->message);
    nng_msg_free(r->bytes);
    free(r);
}

static void set_next_seq(request_queue *q, uint64_t seq) {
    q->window.next_seq = *q->started_before = seq;
}

/* If so, queue_continue finishes it. */
static bool waits_for_memory(request *r, dcd_code code) {
    request_queue *q = r->queue;
    if (code != DCD_OK || r->type->order != FREEING || q->account->slabs_releasing == 0)
        return false;
    q->freeing = r;
    return true;
}

static dcd_code run_handler(request *r, dcd_error *error) {
    wire_bytes name = {"", 0};
    if (!r->message.zone)
        TRY(wire_parse(nng_msg_body(r->bytes), nng_msg_len(r->bytes), &r->message, error));
    TRY(wire_get_text(r->fields, "type", WIRE_REQUIRED, &name, error));
    if (!r->type)
        return fail(error, DCD_BAD_MESSAGE, "unknown request type '%.*s'", WIRE_QUOTE(name));
    TRY(wire_only(r->fields, r->type->fields, error));
    uint64_t since = 0;
    TRY(wire_get_uint(r->fields, "since", WIRE_OPTIONAL, &since, error));
    /* Pipelined work has no effect before its job is launched, and anything else may at once. */
    if (r->type->order == PIPELINED)
        TRY(progress_permit(r->queue->progress, r->seq, since, error));
    else if (r->type->order == IMMEDIATE)
        r->queue->progress->answered = r->seq;
    else
        progress_note_launch(r->queue->progress, r->seq);
    return r->type->start(r, error);
}

static bool is_barrier(const request *r) { return r->type && r->type->order >= BARRIER; }

/* False if it has to wait for staging. */
static bool start(request *r) {
    request_queue *q = r->queue;
    dcd_error error;
    set_next_seq(q, r->seq + 1);
    q->waiting--;
    const dcd_code code = run_handler(r, &error);
    wire_release(&r->message);
    if (code == DCD_BUSY) {
        release_holdings(r);
        set_next_seq(q, r->seq);
        q->waiting++;
        return false;
    }
    if (!r->deferred && !waits_for_memory(r, code)) {
        answer(r, code, &error);
        return true;
    }
    q->active++;
    q->dispatcher->active++;
    q->at_barrier = is_barrier(r);
    return true;
}

static bool may_start(const request *r) {
    const request_queue *q = r->queue;
    if (q->active >= (is_barrier(r) ? 1 : MAX_STARTED_REQUESTS)) return false;
    return r->arrived_ns < q->dispatcher->starts_before_ns;
}

static void pump(request_queue *q) {
    if (q->pumping) return;
    q->pumping = true;
    while (!q->closed && !q->at_barrier) {
        request *r = window_request(&q->window, q->window.next_seq);
        if (!r || !may_start(r) || !start(r)) break;
        q->gap_since_ns = 0;
    }
    q->pumping = false;
}

void request_finish(request *r, dcd_code code, const dcd_error *error) {
    request_queue *q = r->queue;
    const bool made_room = r->room.bytes > 0;
    q->active--;
    q->dispatcher->active--;
    q->at_barrier = false;
    answer(r, code, error);
    if (made_room) staging_offer(q->dispatcher->staging);
    q->settle(q->client);
}

bool queue_continue(request_queue *q) {
    request *r = q->freeing;
    if (!r || q->account->slabs_releasing > 0) {
        pump(q);
        return true;
    }
    q->freeing = NULL;
    request_finish(r, DCD_OK, NULL);
    return false;
}

dcd_code request_outcome(request *r, dcd_error *error) {
    if (r->job.error.code != DCD_OK) *error = r->job.error;
    return r->job.error.code;
}

void request_resume(request *r) {
    dcd_error error;
    r->deferred = false;
    const dcd_code code = r->then(r, &error);
    if (!r->deferred && !waits_for_memory(r, code)) request_finish(r, code, &error);
}

static void on_job_done(job *j) { request_resume((request *)((char *)j - offsetof(request, job))); }

void request_submit(request *r, job_kind kind, request_handler *then) {
    r->job.kind = kind;
    r->deferred = true;
    r->then = then;
    r->job.lane = r->queue->lane;
    r->job.arrived_ns = r->arrived_ns;
    r->job.done = on_job_done;
    r->job.launches = &r->queue->progress->launched;
    r->job.number = r->seq;
    scheduler_submit(r->queue->dispatcher->scheduler, &r->job);
}

static void on_worker(uv_work_t *work) {
    request *r = work->data;
    worker_begin();
    r->job.error.code = r->in_background(r, &r->job.error);
    exit_if_device_lost(r->job.error.code, &r->job.error);
    worker_end();
}

static void on_worker_done(uv_work_t *work, int status) {
    (void)status;
    request_resume(work->data);
}

void request_in_background(request *r, request_handler *in_background, request_handler *then) {
    r->deferred = true;
    r->in_background = in_background;
    r->then = then;
    r->work.data = r;
    progress_note_launch(r->queue->progress, r->seq);
    uv_queue_work(r->queue->dispatcher->loop, &r->work, on_worker, on_worker_done);
}

dcd_code request_read_deadline(request *r, dcd_error *error) {
    uint64_t us = 0;
    TRY(wire_get_uint(r->fields, "deadline_us", WIRE_OPTIONAL, &us, error));
    const bool distant = us > (UINT64_MAX - r->arrived_ns) / NS_PER_US;
    r->job.deadline_ns = us == 0 || distant ? 0 : r->arrived_ns + us * NS_PER_US;
    return DCD_OK;
}

void request_put_times(request *r) {
    wire_put_uint(&r->reply, "queue_ns", r->job.launched_ns - r->job.arrived_ns);
    wire_put_uint(&r->reply, "gpu_ns", r->job.finished_ns - r->job.launched_ns);
}

static void fail_waiting(request_queue *q, const dcd_error *error) {
    while (q->waiting > 0) {
        const uint64_t seq = q->window.next_seq;
        request *r = window_request(&q->window, seq);
        set_next_seq(q, seq + 1);
        if (!r) {
            window_claim(&q->window, seq)->skipped = true;
            continue;
        }
        q->waiting--;
        answer(r, error->code, error);
    }
}

void queue_check_gap(request_queue *q, uint64_t now) {
    if (q->waiting == 0 || window_request(&q->window, q->window.next_seq) ||
        q->dispatcher->starts_before_ns != NOT_DRAINING) {
        q->gap_since_ns = 0;
        return;
    }
    if (!q->gap_since_ns) q->gap_since_ns = now;
    if (now - q->gap_since_ns < q->dispatcher->settings->gap_ms * NS_PER_MS) return;
    dcd_error error;
    error_format(&error, DCD_OUT_OF_ORDER,
                 "request %" PRIu64 " did not arrive in time, so those behind it were not run",
                 q->window.next_seq);
    fail_waiting(q, &error);
}

static bool retry_staging(void *context) {
    request_queue *q = context;
    const uint64_t seq = q->window.next_seq;
    pump(q);
    return q->window.next_seq != seq || q->closed;
}

bool queue_open(request_queue *q) {
    q->staging =
        (staging_user){.staging = q->dispatcher->staging, .retry = retry_staging, .context = q};
    return window_open(&q->window, q->dispatcher->settings, *q->started_before);
}

void queue_start_at(request_queue *q, progress *p, uint64_t seq) {
    q->progress = p;
    q->window.oldest_seq = seq;
    set_next_seq(q, seq);
}

void queue_close(request_queue *q, const dcd_error *error) {
    q->closed = true;
    fail_waiting(q, error);
}

void queue_destroy(request_queue *q) {
    window_close(&q->window);
    staging_stop_waiting(&q->staging);
}

/* A number that has been seen before. On DCD_OK the exchange is dealt with. */
static dcd_code repeat(request_queue *q, uint64_t seq, const request_type *type, exchange *x,
                       dcd_error *error) {
    const window_entry *entry = window_at(&q->window, seq);
    request *r = window_request(&q->window, seq);
    if (r) {
        /* The sender has given up on the first copy, or its connection has. */
        exchange_answer(r->exchange, NULL, DCD_BUSY,
                        &(dcd_error){DCD_BUSY, "a repeat of this request gets its reply"});
        r->exchange = x;
    } else if (entry->seq == seq && entry->reply) {
        exchange_reply(x, entry->reply, entry->reply_size);
    } else if (entry->seq == seq && entry->skipped) {
        return fail(error, DCD_OUT_OF_ORDER, "request %" PRIu64 " came too late and was not run",
                    seq);
    } else {
        return progress_explain_loss(q->progress, seq, type && type->order == PIPELINED, error);
    }
    return DCD_OK;
}

static dcd_code check_room(const request_queue *q, uint64_t seq, size_t size, dcd_error *error) {
    const config *settings = q->dispatcher->settings;
    if (seq - q->window.oldest_seq >= settings->queue_depth)
        return fail(error, DCD_BUSY,
                    "request %" PRIu64 " is too far ahead: the oldest unanswered one is %" PRIu64
                    " and --queue-depth is %" PRIu64,
                    seq, q->window.oldest_seq, settings->queue_depth);
    const bool fills_gap = seq == q->window.next_seq && q->waiting > 0;
    if (!fills_gap && q->queued_bytes + size > queue_bytes_limit(settings))
        return fail(error, DCD_BUSY,
                    "the client's unanswered requests would pass %" PRIu64 " bytes",
                    queue_bytes_limit(settings));
    return DCD_OK;
}

static const request_type *type_named(const dispatcher *d, wire_bytes name) {
    for (const request_type *type = d->types; type->name; type++)
        if (wire_equals(name, type->name)) return type;
    return NULL;
}

dcd_code queue_admit(request_queue *q, uint64_t seq, wire_bytes type, exchange *x, nng_msg **bytes,
                     const wire_message *message, dcd_error *error) {
    if (seq < q->window.next_seq || window_request(&q->window, seq))
        return repeat(q, seq, type_named(q->dispatcher, type), x, error);
    if (check_room(q, seq, nng_msg_len(*bytes), error) != DCD_OK) {
        count_up(&q->usage->errors[DCD_BUSY], 1);
        return DCD_BUSY;
    }

    request *r = malloc(sizeof *r);
    if (!r) return fail(error, DCD_BUSY, "no host memory for a request");
    window_entry *entry = window_claim(&q->window, seq);
    if (!entry->arrived_ns) entry->arrived_ns = now_ns();
    *r = (request){.client = q->client,
                   .services = q->dispatcher->services,
                   .queue = q,
                   .seq = seq,
                   .arrived_ns = entry->arrived_ns,
                   .exchange = x,
                   .bytes = *bytes,
                   .message = *message,
                   .fields = &r->message.root,
                   .type = type_named(q->dispatcher, type),
                   .room.user = &q->staging};
    wire_begin(&r->reply);
    q->queued_bytes += nng_msg_len(*bytes);
    if (seq > q->progress->arrived) q->progress->arrived = seq;
    q->waiting++;
    entry->request = r;
    *bytes = NULL;
    pump(q);
    /* Parsed, a message can be many times its size, so one that waits is parsed again later. */
    if (seq >= q->window.next_seq) wire_release(&entry->request->message);
    return DCD_OK;
}
