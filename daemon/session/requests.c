#include "daemon/session/requests.h"

#include "daemon/memory/staging.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of one client. More would not keep the GPU any busier, but would hold staging that others need,
 * and would all have to finish before a restart. */
enum { MAX_STARTED_REQUESTS = 8 };

static request *request_numbered(const client *c, uint64_t seq) {
    const window_entry *entry = entry_of(c, seq);
    return entry->seq == seq ? entry->request : NULL;
}

static void uncache(client *c, window_entry *entry) {
    c->cached_bytes -= entry->reply_size;
    free(entry->reply);
    entry->reply = NULL;
    entry->reply_size = 0;
}

static window_entry *claim_entry(client *c, uint64_t seq) {
    window_entry *entry = entry_of(c, seq);
    uncache(c, entry);
    if (entry->seq != seq) *entry = (window_entry){.seq = seq};
    return entry;
}

/* Takes the writer's bytes. */
static void cache_reply(client *c, window_entry *entry, wire_writer *reply) {
    char *bytes = realloc(reply->buffer.data, reply->buffer.size);
    if (!bytes) return;
    entry->reply = bytes;
    entry->reply_size = reply->buffer.size;
    reply->buffer.data = NULL;
    c->cached_bytes += entry->reply_size;
    /* From the place of the next request on, the window holds the oldest replies first. */
    const uint64_t depth = c->engine->settings.queue_depth;
    for (uint64_t i = 0; i < depth && c->cached_bytes > reply_cache_limit(c->engine); i++)
        uncache(c, entry_of(c, c->next_seq + i));
}

static void release_holdings(request *r) {
    if (r->state) r->free_state(r);
    r->state = NULL;
    pins_release(&r->pins);
    staging_release(r);
}

/* Answers and frees a request, started or not. */
static void answer(request *r, dcd_code code, const dcd_error *error) {
    client *c = r->client;
    window_entry *entry = entry_of(c, r->seq);
    if (code != DCD_OK) count_up(&c->usage.errors[code], 1);
    count_up(&c->engine->errors[code], 1);
    wire_put_outcome(&r->reply, code, error);
    if (wire_finish(&r->reply, NULL) == DCD_OK) {
        if (r->exchange) exchange_reply(r->exchange, r->reply.buffer.data, r->reply.buffer.size);
        cache_reply(c, entry, &r->reply);
    } else if (r->exchange) {
        exchange_answer(r->exchange, NULL, DCD_OUTCOME_UNKNOWN, NULL);
    }
    entry->request = NULL;
    c->queued_bytes -= nng_msg_len(r->bytes);
    while (c->oldest_seq < c->next_seq && !request_numbered(c, c->oldest_seq)) c->oldest_seq++;

    release_holdings(r);
    wire_discard(&r->reply);
    wire_release(&r->message);
    nng_msg_free(r->bytes);
    free(r);
}

static void set_next_seq(client *c, uint64_t seq) {
    c->next_seq = c->engine->journal.ledger->clients[c->slot].next_seq = seq;
}

/* Slabs that the handler releases count as the client's, whoever owns them. */
static dcd_code call_handler(request *r, request_handler *handler, dcd_error *error) {
    engine *e = r->client->engine;
    e->releaser = r->type->order == FREEING ? r->client : NULL;
    const dcd_code code = handler(r, error);
    e->releaser = NULL;
    return code;
}

/* If so, client_settle finishes it. */
static bool waits_for_memory(request *r, dcd_code code) {
    client *c = r->client;
    if (code != DCD_OK || r->type->order != FREEING || c->slabs_releasing == 0) return false;
    c->freeing = r;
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
    return call_handler(r, r->type->start, error);
}

static bool is_barrier(const request *r) { return r->type && r->type->order != PIPELINED; }

/* False if it has to wait for staging. */
static bool start(request *r) {
    client *c = r->client;
    dcd_error error;
    /* The ledger is told first: if the engine dies from here on, the request is not run again. */
    set_next_seq(c, r->seq + 1);
    c->waiting--;
    const dcd_code code = run_handler(r, &error);
    wire_release(&r->message);
    if (code == DCD_BUSY) {
        release_holdings(r);
        set_next_seq(c, r->seq);
        c->waiting++;
        return false;
    }
    if (!r->deferred && !waits_for_memory(r, code)) {
        answer(r, code, &error);
        return true;
    }
    c->active++;
    c->engine->active_requests++;
    c->at_barrier = is_barrier(r);
    return true;
}

/* A restart leaves waiting requests to the next engine. A stop serves those that came before it. */
static bool may_start(const request *r) {
    const engine *e = r->client->engine;
    if (r->client->active >= (is_barrier(r) ? 1 : MAX_STARTED_REQUESTS)) return false;
    return e->phase == SERVING || (!e->restarting && r->arrived_ns < e->drain_began_ns);
}

void requests_pump(client *c) {
    if (c->pumping) return;
    c->pumping = true;
    while (!c->closing && !c->at_barrier) {
        request *r = request_numbered(c, c->next_seq);
        if (!r || !may_start(r) || !start(r)) break;
        c->gap_since_ns = 0;
    }
    c->pumping = false;
}

void request_finish(request *r, dcd_code code, const dcd_error *error) {
    client *c = r->client;
    const bool made_room = r->staged_bytes > 0;
    c->active--;
    c->engine->active_requests--;
    c->at_barrier = false;
    answer(r, code, error);
    if (made_room) staging_offer(c->engine);
    client_settle(c);
}

dcd_code request_outcome(request *r, dcd_error *error) {
    if (r->job.error.code != DCD_OK) *error = r->job.error;
    return r->job.error.code;
}

static void resume(request *r) {
    dcd_error error;
    const dcd_code code = call_handler(r, r->then, &error);
    if (!waits_for_memory(r, code)) request_finish(r, code, &error);
}

static void on_job_done(job *j) { resume((request *)((char *)j - offsetof(request, job))); }

void request_submit(request *r, job_kind kind, request_handler *then) {
    r->job.kind = kind;
    r->deferred = true;
    r->then = then;
    r->job.lane = r->client->lane;
    r->job.arrived_ns = r->arrived_ns;
    r->job.done = on_job_done;
    scheduler_submit(r->client->engine->scheduler, &r->job);
}

static void on_worker(uv_work_t *work) {
    request *r = work->data;
    r->job.error.code = r->in_background(r, &r->job.error);
    exit_if_device_lost(r->job.error.code, &r->job.error);
}

static void on_worker_done(uv_work_t *work, int status) {
    (void)status;
    resume(work->data);
}

void request_in_background(request *r, request_handler *in_background, request_handler *then) {
    r->deferred = true;
    r->in_background = in_background;
    r->then = then;
    r->work.data = r;
    uv_queue_work(&r->client->engine->loop, &r->work, on_worker, on_worker_done);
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

dcd_code request_must_be_local(const request *r, const char *what, dcd_error *error) {
    if (r->client->who.local && exchange_peer(r->exchange).local) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "%s are for local clients, and this one is on TCP", what);
}

void requests_fail_waiting(client *c, const dcd_error *error) {
    while (c->waiting > 0) {
        const uint64_t seq = c->next_seq;
        request *r = request_numbered(c, seq);
        set_next_seq(c, seq + 1);
        if (!r) {
            claim_entry(c, seq)->skipped = true;
            continue;
        }
        c->waiting--;
        answer(r, error->code, error);
    }
}

void requests_check_gap(client *c, uint64_t now) {
    if (c->waiting == 0 || request_numbered(c, c->next_seq) || c->engine->phase != SERVING) {
        c->gap_since_ns = 0;
        return;
    }
    if (!c->gap_since_ns) c->gap_since_ns = now;
    if (now - c->gap_since_ns < c->engine->settings.gap_ms * NS_PER_MS) return;
    dcd_error error;
    error_format(&error, DCD_OUT_OF_ORDER,
                 "request %" PRIu64 " did not arrive in time, so those behind it were not run",
                 c->next_seq);
    requests_fail_waiting(c, &error);
}

void requests_forget_client(client *c) {
    for (uint64_t i = 0; i < c->engine->settings.queue_depth; i++) uncache(c, &c->window[i]);
    free(c->window);
    staging_forget_client(c);
}

/* A number that has been seen before. On DCD_OK the exchange is dealt with. */
static dcd_code repeat(client *c, uint64_t seq, exchange *x, dcd_error *error) {
    const window_entry *entry = entry_of(c, seq);
    request *r = request_numbered(c, seq);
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
        return fail(error, DCD_OUTCOME_UNKNOWN,
                    "request %" PRIu64 " was started before and its reply is gone, as after an "
                    "engine crash; it may have run in whole or in part, and was not run again",
                    seq);
    }
    return DCD_OK;
}

static dcd_code check_room(const client *c, uint64_t seq, size_t size, dcd_error *error) {
    const engine *e = c->engine;
    if (seq - c->oldest_seq >= e->settings.queue_depth)
        return fail(error, DCD_BUSY,
                    "request %" PRIu64 " is too far ahead: the oldest unanswered one is %" PRIu64
                    " and --queue-depth is %" PRIu64,
                    seq, c->oldest_seq, e->settings.queue_depth);
    const bool fills_gap = seq == c->next_seq && c->waiting > 0;
    if (!fills_gap && c->queued_bytes + size > queue_bytes_limit(e))
        return fail(error, DCD_BUSY,
                    "the client's unanswered requests would pass %" PRIu64 " bytes",
                    queue_bytes_limit(e));
    return DCD_OK;
}

/* On DCD_OK the exchange is dealt with, and `*bytes` is NULL if a request took the message. */
static dcd_code admit(engine *e, exchange *x, nng_msg **bytes, wire_message *message,
                      wire_bytes type, dcd_error *error) {
    client *c;
    uint64_t seq = 0;
    TRY(client_identify(e, &message->root, &c, error));
    TRY(wire_get_uint(&message->root, "seq", WIRE_REQUIRED, &seq, error));
    if (seq == 0) return fail(error, DCD_BAD_MESSAGE, "field 'seq' counts from 1");
    const uint64_t now = now_ns();
    if (exchange_pipe(x).id != c->pipe.id && pipe_is_open(exchange_pipe(x)))
        c->pipe = exchange_pipe(x);
    c->seen_ns = now;
    if (seq < c->next_seq || request_numbered(c, seq)) return repeat(c, seq, x, error);
    if (check_room(c, seq, nng_msg_len(*bytes), error) != DCD_OK) {
        count_up(&c->usage.errors[DCD_BUSY], 1);
        return DCD_BUSY;
    }

    request *r = malloc(sizeof *r);
    if (!r) return fail(error, DCD_BUSY, "no host memory for a request");
    window_entry *entry = claim_entry(c, seq);
    if (!entry->arrived_ns) entry->arrived_ns = now;
    *r = (request){.client = c,
                   .seq = seq,
                   .arrived_ns = entry->arrived_ns,
                   .exchange = x,
                   .bytes = *bytes,
                   .message = *message,
                   .fields = &r->message.root,
                   .type = request_type_named(type)};
    wire_begin(&r->reply);
    c->queued_bytes += nng_msg_len(*bytes);
    c->waiting++;
    entry->request = r;
    *bytes = NULL;
    requests_pump(c);
    /* Parsed, a message can be many times its size, so one that waits is parsed again later. */
    if (seq >= c->next_seq) wire_release(&entry->request->message);
    return DCD_OK;
}

static dcd_code greet(engine *e, exchange *x, const wire_value *message, dcd_error *error) {
    if (e->phase == CLOSING) return fail(error, DCD_DISCONNECTED, "the daemon is stopping");
    wire_writer reply;
    wire_begin(&reply);
    const dcd_code code = client_hello(e, x, message, &reply, error);
    if (code == DCD_OK)
        exchange_answer(x, &reply, DCD_OK, NULL);
    else
        wire_discard(&reply);
    return code;
}

void requests_receive(void *context, exchange *x, nng_msg *bytes) {
    engine *e = context;
    dcd_error error;
    wire_message message;
    wire_bytes type = {"", 0};
    dcd_code code = wire_parse(nng_msg_body(bytes), nng_msg_len(bytes), &message, &error);
    if (code == DCD_OK) {
        wire_get_text(&message.root, "type", WIRE_OPTIONAL, &type, NULL);
        code = wire_equals(type, "hello") ? greet(e, x, &message.root, &error)
                                          : admit(e, x, &bytes, &message, type, &error);
    }
    if (code != DCD_OK) {
        count_up(&e->errors[code], 1);
        exchange_answer(x, NULL, code, &error);
    }
    if (bytes) {
        wire_release(&message);
        nng_msg_free(bytes);
    }
    engine_stay_awake(e);
}
