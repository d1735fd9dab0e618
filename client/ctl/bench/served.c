/* The paths through the daemon: a plain call, a step by socket, a doorbell and a GPU stream. */
#include "client/ctl/bench/bench.h"
#include "proto/layout.h"

#include <stdlib.h>
#include <string.h>

#define PATIENCE_MS 60000

typedef struct session {
    dcd_client *client;
    dcd_call *calls[MAX_CALLS_AT_ONCE]; /* all the same one */
    dcd_buffer out;
    dcd_step step;
    dcd_request *requests[MAX_DEPTH];
    dcd_doorbell *doorbells[MAX_DEPTH];

    /* The stream's own kernel counts its runs in `progress`. */
    const backend *api;
    backend_stream *stream;
    slab_mapping progress;
    uint32_t enqueued, finished;
} session;

int patience_ms(const worker *w) {
    return w->target->options.timeout_ms ? w->target->options.timeout_ms : PATIENCE_MS;
}

static dcd_code place_tensor(worker *w, int index, dcd_error *error) {
    session *s = w->state;
    const demo_op *op = w->load->op;
    const op_tensor *tensor = &w->scene->host.tensors[index];
    const char *argument = op_table[op->op].tensors[index].name;
    if (is_published(w->load, index)) {
        char *name = published_name(w->address, op->op, index);
        dcd_set_published(s->calls[0], argument, name);
        free(name);
        return DCD_OK;
    }
    const bool on_host = w->load->host_activations && !(op->resident >> index & 1);
    const dcd_memory memory = on_host ? DCD_MEMORY_HOST : DCD_MEMORY_DEVICE;
    dcd_tensor placed;
    TRY(scene_upload(s->client, tensor, memory, &placed, error));
    dcd_set_tensor(s->calls[0], argument, &placed);
    if (index == op->out) s->out = placed.buffer;
    return DCD_OK;
}

static dcd_code open_call(worker *w, dcd_error *error) {
    session *s = w->state = allocate(1, sizeof *s);
    dcd_options options = w->target->options;
    options.name = "decodectl bench";
    options.priority = w->load->priority;
    TRY(dcd_connect(w->target->url, &options, &s->client, error));
    s->calls[0] = scene_call(w->scene);
    for (int i = 1; i < w->load->calls; i++) s->calls[i] = s->calls[0];
    for (int i = 0; i < OP_MAX_TENSORS; i++)
        if (w->scene->host.tensors[i].data) TRY(place_tensor(w, i, error));
    return DCD_OK;
}

static dcd_code open_step(worker *w, dcd_error *error) {
    TRY(open_call(w, error));
    session *s = w->state;
    return dcd_prepare(s->client, s->calls, (size_t)w->load->calls, &s->step, error);
}

static dcd_code open_doorbells(worker *w, dcd_error *error) {
    TRY(open_step(w, error));
    session *s = w->state;
    for (int i = 0; i < w->load->depth; i++)
        TRY(dcd_doorbell_open(s->client, &s->doorbells[i], error));
    return DCD_OK;
}

static dcd_code open_stream(worker *w, dcd_error *error) {
    if (strcmp(w->target->backend, "cpu") == 0)
        return fail(error, DCD_UNSUPPORTED, "stream order needs a GPU");
    TRY(open_step(w, error));
    session *s = w->state;
    device_info device;
    TRY(dcd_doorbell_open(s->client, &s->doorbells[0], error));
    TRY(open_same_device(w->target, &s->api, &device, error));
    TRY(s->api->slab_create(MEMORY_HOST, device.slab_unit, &s->progress, error));
    return s->api->stream_create(&s->stream, error);
}

static dcd_code start_call(worker *w, int slot, dcd_error *error) {
    session *s = w->state;
    return dcd_submit(s->client, s->calls, (size_t)w->load->calls, 0, &s->requests[slot], error);
}

static dcd_code start_step(worker *w, int slot, dcd_error *error) {
    session *s = w->state;
    return dcd_submit_run(s->client, s->step, NULL, 0, 0, &s->requests[slot], error);
}

static dcd_code start_doorbell(worker *w, int slot, dcd_error *error) {
    session *s = w->state;
    return dcd_doorbell_ring(s->doorbells[slot], s->step, 0, error);
}

static dcd_code start_stream(worker *w, int slot, dcd_error *error) {
    (void)slot;
    session *s = w->state;
    TRY(dcd_doorbell_enqueue(s->doorbells[0], s->step, s->stream, error));
    return s->api->signal(s->stream, (uint32_t *)s->progress.device, ++s->enqueued, error);
}

static dcd_code finish_request(worker *w, int slot, account *spent, dcd_error *error) {
    dcd_request **request = &((session *)w->state)->requests[slot];
    const dcd_code code = dcd_wait(*request, patience_ms(w), error);
    *spent = (account){dcd_request_detail(*request, DCD_QUEUE_NS),
                       dcd_request_detail(*request, DCD_GPU_NS)};
    dcd_request_free(*request);
    *request = NULL;
    return code;
}

account account_of(const dcd_doorbell *doorbell) {
    return (account){dcd_doorbell_detail(doorbell, DCD_QUEUE_NS),
                     dcd_doorbell_detail(doorbell, DCD_GPU_NS)};
}

static dcd_code finish_doorbell(worker *w, int slot, account *spent, dcd_error *error) {
    dcd_doorbell *doorbell = ((session *)w->state)->doorbells[slot];
    TRY(dcd_doorbell_wait(doorbell, patience_ms(w), error));
    *spent = account_of(doorbell);
    return DCD_OK;
}

static dcd_code finish_stream(worker *w, int slot, account *spent, dcd_error *error) {
    (void)slot;
    session *s = w->state;
    const uint64_t deadline = now_ns() + (uint64_t)patience_ms(w) * 1000000;
    while (atomic_load((_Atomic uint32_t *)s->progress.host) == s->finished)
        if (now_ns() > deadline) return fail(error, DCD_TIMEOUT, "the stream has stopped");
    s->finished++;
    *spent = account_of(s->doorbells[0]);
    return dcd_doorbell_error(s->doorbells[0], error);
}

static dcd_code fetch(worker *w, dcd_error *error) {
    session *s = w->state;
    const op_tensor *out = &w->scene->host.tensors[w->load->op->out];
    return dcd_read(s->client, s->out, 0, out->data, (size_t)layout_bytes(&out->layout), error);
}

static void close_session(worker *w) {
    session *s = w->state;
    if (!s) return;
    for (int i = 0; i < w->load->depth; i++) {
        dcd_request_free(s->requests[i]);
        dcd_doorbell_close(s->doorbells[i]);
    }
    if (s->stream) s->api->stream_destroy(s->stream);
    dcd_call_free(s->calls[0]);
    dcd_close(s->client);
    free(s);
}

/* clang-format off */
const path call_path = {"call", false, open_call, start_call, finish_request, fetch, close_session};
const path step_path = {"step", false, open_step, start_step, finish_request, fetch, close_session};
const path doorbell_path =
    {"doorbell", false, open_doorbells, start_doorbell, finish_doorbell, fetch, close_session};
const path stream_path =
    {"stream", true, open_stream, start_stream, finish_stream, fetch, close_session};
/* clang-format on */
