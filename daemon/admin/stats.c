#include "daemon/admin/stats.h"

#include "daemon/admin/model_figures.h"
#include "daemon/handlers/sequences.h"
#include "daemon/handlers/steps.h"
#include "daemon/host.h"
#include "daemon/session/gate.h"

#include <inttypes.h>
#include <unistd.h>

static void put_histogram(wire_writer *reply, const char *key, const histogram *h) {
    wire_open_map(reply, key);
    wire_put_uint(reply, "sum_ns", count_of(&h->sum_ns));
    wire_open_list(reply, "buckets");
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++)
        wire_put_uint(reply, NULL, count_of(&h->buckets[i]));
    wire_close(reply);
    wire_close(reply);
}

static void put_errors(wire_writer *reply, const counter *errors) {
    wire_open_map(reply, "errors");
    for (int code = DCD_OK + 1; code < CODE_COUNT; code++)
        if (count_of(&errors[code]))
            wire_put_uint(reply, dcd_code_name((dcd_code)code), count_of(&errors[code]));
    wire_close(reply);
}

static void put_usage(wire_writer *reply, const usage *u) {
    const uint64_t gpu_ns = count_of(&u->gpu.sum_ns), bytes = count_of(&u->bytes);
    wire_put_uint(reply, "calls", count_of(&u->calls));
    wire_put_uint(reply, "bytes", bytes);
    wire_put_double(reply, "bytes_per_s", gpu_ns ? 1e9 * (double)bytes / (double)gpu_ns : 0);
    put_errors(reply, u->errors);
    put_histogram(reply, "queue_time", &u->queue);
    put_histogram(reply, "gpu_time", &u->gpu);
}

static void put_client(wire_writer *reply, const client *c) {
    wire_open_map(reply, NULL);
    wire_put_uint(reply, "client", c->id);
    wire_put_text(reply, "name", c->name);
    wire_put_text(reply, "priority", priority_names[c->priority]);
    wire_put_bool(reply, "local", c->who.local);
    if (c->who.local) wire_put_uint(reply, "uid", c->who.uid);
    if (c->who.local) wire_put_int(reply, "pid", c->who.pid);
    wire_put_bool(reply, "connected", pipe_is_open(c->pipe));
    wire_put_bool(reply, "closing", c->closing);
    wire_put_uint(reply, "memory_bytes", c->account.bytes);
    wire_put_uint(reply, "buffers", c->account.buffer_count);
    wire_put_uint(reply, "imports", c->account.import_count);
    wire_put_uint(reply, "steps", steps_count(c));
    wire_put_uint(reply, "doorbells", c->holdings->bell_count);
    wire_put_uint(reply, "sequences", HASH_COUNT(c->holdings->sequences));
    wire_put_uint(reply, "queued", c->queue.waiting + c->queue.active);
    put_usage(reply, &c->usage);
    wire_close(reply);
}

static void put_model(wire_writer *reply, const model *m) {
    const model_figures figures = figures_of_model(m);
    wire_open_map(reply, m->plan.spec.name);
    for (int i = 0; i < MODEL_FIGURES; i++)
        wire_put_uint(reply, figures.each[i].name, figures.each[i].value);
    put_histogram(reply, "first_token_time", &m->first_token);
    put_histogram(reply, "next_token_time", &m->next_token);
    put_usage(reply, &m->usage);
    wire_close(reply);
}

static void put_memory(const services *s, wire_writer *reply) {
    wire_open_map(reply, "memory");
    wire_put_uint(reply, "device_bytes", heap_device_bytes(s->heap));
    wire_put_uint(reply, "host_bytes", s->heap->pool_bytes[POOL_HOST]);
    wire_put_uint(reply, "transfer_bytes", s->heap->pool_bytes[POOL_TRANSFER]);
    wire_put_uint(reply, "published_bytes", s->heap->published_bytes);
    wire_put_uint(reply, "workspace_bytes", count_of(&s->device_stats->workspace_bytes));
    wire_put_uint(reply, "slabs", s->heap->slab_count);
    wire_put_uint(reply, "buffers", s->heap->buffer_count);
    wire_put_uint(reply, "names", s->names->count);
    wire_close(reply);
}

static void put_device_work(const device_stats *stats, wire_writer *reply) {
    wire_open_map(reply, "plans");
    wire_put_uint(reply, "cached", count_of(&stats->plans.cached));
    wire_put_uint(reply, "hits", count_of(&stats->plans.hits));
    wire_put_uint(reply, "misses", count_of(&stats->plans.misses));
    wire_put_uint(reply, "evictions", count_of(&stats->plans.evictions));
    wire_close(reply);
    wire_open_map(reply, "merges");
    wire_put_uint(reply, "passes", count_of(&stats->merged_passes));
    wire_put_uint(reply, "calls", count_of(&stats->merged_calls));
    wire_close(reply);
    wire_put_uint(reply, "doorbell_runs", count_of(&stats->doorbell_runs));
    wire_open_map(reply, "ops");
    for (int op = 0; op < OP_COUNT; op++) {
        wire_open_map(reply, op_table[op].name);
        put_usage(reply, &stats->ops[op]);
        wire_close(reply);
    }
    wire_close(reply);
}

static void put_build(wire_writer *reply) {
    wire_open_map(reply, "build");
    wire_put_text(reply, "compiler", __VERSION__);
    wire_put_text(reply, "nng", nng_version());
    wire_put_text(reply, "libuv", uv_version_string());
    wire_put_text(reply, "msgpack", msgpack_version());
    wire_close(reply);
}

static dcd_code handle_stats(const overview *view, const wire_value *fields, wire_writer *reply,
                             dcd_error *error) {
    TRY(wire_only(fields, "type auth", error));
    const services *s = view->services;
    wire_put_int(reply, "engine_pid", getpid());
    wire_put_int(reply, "keeper_pid", getppid());
    wire_put_text(reply, "version", DECODED_VERSION);
    wire_put_bool(reply, "spare", s->settings->is_spare);
    wire_put_text(reply, "state", view->state(view->context));
    wire_put_uint(reply, "restarts", s->journal->ledger->epoch - 1);
    wire_put_uint(reply, "crashes", engine_crashes(s->journal->ledger));
    if (view->mps != MPS_UNKNOWN) wire_put_bool(reply, "mps", view->mps == MPS_ON);
    wire_put_double(reply, "uptime_s", (double)(now_ns() - view->started_ns) / 1e9);
    put_build(reply);
    describe_daemon(s->heap, reply);
    put_memory(s, reply);
    put_errors(reply, view->errors);
    put_device_work(s->device_stats, reply);
    wire_open_map(reply, "models");
    for (const model *m = models_next(s->models, NULL); m; m = models_next(s->models, m))
        put_model(reply, m);
    wire_close(reply);
    wire_open_list(reply, "clients");
    for (const client *c = s->clients->by_id; c; c = c->hh.next) put_client(reply, c);
    wire_close(reply);
    return DCD_OK;
}

static dcd_code handle_evict(const overview *view, const wire_value *fields, dcd_error *error) {
    uint64_t id = 0;
    TRY(wire_only(fields, "type client", error));
    TRY(wire_get_uint(fields, "client", WIRE_REQUIRED, &id, error));
    client *c = client_with_id(view->services->clients, id);
    if (!c) return fail(error, DCD_BAD_HANDLE, "there is no client %" PRIu64, id);
    client_close(c, "the administrator evicted it");
    return DCD_OK;
}

/* Sets `*x` to NULL if the answer comes later. */
static dcd_code handle(const overview *view, exchange **x, const wire_value *fields,
                       wire_writer *reply, dcd_error *error) {
    enum { STATS, EVICT, RESTART };
    static const char *const types[] = {"stats", "evict", "restart", NULL};
    int type = STATS;
    TRY(wire_get_choice(fields, "type", WIRE_REQUIRED, types, &type, error));
    if (!exchange_peer(*x).local)
        TRY(credentials_admit(view->credentials, view->services->settings, fields, error));
    exchange_recognise(*x);
    if (type == STATS) return handle_stats(view, fields, reply, error);
    if (!is_administrator(exchange_peer(*x).uid))
        return fail(error, DCD_DENIED, "only root and the daemon's own user may %s, over ipc://",
                    types[type]);
    if (type == EVICT) return handle_evict(view, fields, error);
    TRY(wire_only(fields, "type", error));
    TRY(view->restart(view->context, *x, error));
    *x = NULL;
    return DCD_OK;
}

void stats_receive(void *context, exchange *x, nng_msg *bytes) {
    dcd_error error;
    wire_message message;
    wire_writer reply;
    wire_begin(&reply);
    dcd_code code = wire_parse(nng_msg_body(bytes), nng_msg_len(bytes), &message, &error);
    if (code == DCD_OK) code = handle(context, &x, &message.root, &reply, &error);
    if (x)
        exchange_answer(x, &reply, code, &error);
    else
        wire_discard(&reply);
    wire_release(&message);
    nng_msg_free(bytes);
}
