/* Putting one job on its lane's stream, and reading what became of it. */
#include "daemon/device/internal.h"

#include <stdlib.h>

/* Up to this size, a kernel copies with less delay than the copy engine. */
enum { SMALL_COPY_BYTES = 64 << 10 };

dcd_code lane_stream(scheduler *s, lane *l, dcd_error *error) {
    if (l->stream) return DCD_OK;
    const dcd_code code = s->api->stream_create(&l->stream, error);
    exit_if_device_lost(code, error);
    return code;
}

dcd_code launch_copies(scheduler *s, lane *l, copy_list copies, dcd_error *error) {
    for (int i = 0; i < copies.count; i++) {
        const copy_span *span = &copies.spans[i];
        if (span->bytes > SMALL_COPY_BYTES)
            TRY(s->api->copy(l->stream, span->dst, span->src, span->bytes, error));
        else if (span->bytes > 0)
            TRY(s->api->copy_spans(l->stream, span, 1, error));
    }
    return DCD_OK;
}

static void unpin_all(scheduler *s, binding **bindings, int count) {
    for (int i = 0; i < count; i++)
        if (bindings[i]) plan_unpin(s, bindings[i]);
    free(bindings);
}

/* All plans are made before anything launches, so that a list which cannot run does not start. */
static dcd_code bind_all(scheduler *s, lane *l, const program *p, binding ***bound,
                         int *failed_call, dcd_error *error) {
    binding **bindings = calloc((size_t)p->count + 1, sizeof(binding *));
    if (!bindings) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the calls' plans");
    for (int i = 0; i < p->count; i++) {
        if (p->calls[i].empty) continue;
        const dcd_code code = plan_bind(s, l, &p->calls[i], &bindings[i], error);
        if (code != DCD_OK) {
            *failed_call = i;
            unpin_all(s, bindings, i);
            return code;
        }
    }
    *bound = bindings;
    return DCD_OK;
}

static dcd_code launch_bound(const scheduler *s, const program *p, binding *const *bindings,
                             flight *f, int *failed_call, dcd_error *error) {
    for (int i = 0; i < p->count; i++) {
        if (!bindings[i]) continue;
        const dcd_code code =
            plan_launch(s, bindings[i], &p->calls[i], &f->device->faults[i], error);
        if (code != DCD_OK) {
            *failed_call = i;
            return code;
        }
    }
    return DCD_OK;
}

/* Sets `*failed_call` to the call that an error came from. */
static dcd_code launch_program(scheduler *s, lane *l, const program *p, flight *f, int *failed_call,
                               dcd_error *error) {
    binding **bindings;
    TRY(bind_all(s, l, p, &bindings, failed_call, error));
    const dcd_code code = launch_bound(s, p, bindings, f, failed_call, error);
    unpin_all(s, bindings, p->count);
    return code;
}

static dcd_code capture(scheduler *s, lane *l, step *st, int *failed_call, dcd_error *error) {
    flight *f = &l->flights[0];
    TRY(s->api->capture_begin(l->stream, error));
    dcd_code code = launch_bound(s, &st->program, st->bindings, f, failed_call, error);
    if (code == DCD_OK) /* 3 us sooner here than in a launch of its own */
        code = s->api->signal(l->stream, (uint32_t *)&f->device->done, GRAPH_DONE, error);
    const dcd_code ended =
        s->api->capture_end(l->stream, &st->graph, code == DCD_OK ? error : NULL);
    if (ended != DCD_OK) st->graph = NULL;
    return code == DCD_OK ? ended : code;
}

dcd_code step_build(scheduler *s, lane *l, step *st, int *failed_call, dcd_error *error) {
    TRY(lane_stream(s, l, error));
    TRY(bind_all(s, l, &st->program, &st->bindings, failed_call, error));
    if (!s->setup.device->graphs) return DCD_OK;
    const dcd_code code = capture(s, l, st, failed_call, error);
    if (code != DCD_OK) step_unbuild(s, st);
    return code;
}

void step_unbuild(scheduler *s, step *st) {
    if (st->graph) s->api->graph_destroy(st->graph);
    if (st->bindings) unpin_all(s, st->bindings, st->program.count);
    st->graph = NULL;
    st->bindings = NULL;
}

static dcd_code launch_step(scheduler *s, lane *l, job *j, flight *f) {
    step *st = j->step;
    if (!st->bindings) TRY(step_build(s, l, st, &j->failed_call, &j->error));
    if (st->graph) return s->api->graph_launch(l->stream, st->graph, &j->error);
    return launch_bound(s, &st->program, st->bindings, f, &j->failed_call, &j->error);
}

static dcd_code launch_work(scheduler *s, lane *l, job *j, flight *f) {
    TRY(launch_copies(s, l, j->before, &j->error));
    if (j->step)
        TRY(launch_step(s, l, j, f));
    else if (j->program)
        TRY(launch_program(s, l, j->program, f, &j->failed_call, &j->error));
    return launch_copies(s, l, j->after, &j->error);
}

void launch_signal(scheduler *s, lane *l, flight *f) {
    dcd_error error;
    f->awaited = ALL_DONE;
    if (s->api->signal(l->stream, (uint32_t *)&f->device->done, ALL_DONE, &error) == DCD_OK) return;
    /* What was launched must still end before its memory can be let go. */
    exit_if_device_lost(s->api->stream_wait(l->stream, &error), &error);
    atomic_store(&f->host->done, ALL_DONE);
}

void launch_job(scheduler *s, lane *l, flight *f) {
    job *j = f->jobs;
    const dcd_code code = launch_work(s, l, j, f);
    exit_if_device_lost(code, &j->error);
    if (code == DCD_OK && j->step && j->step->graph && j->after.count == 0)
        f->awaited = GRAPH_DONE;
    else
        launch_signal(s, l, f);
}

void read_faults(flight *f, job *j) {
    const program *p = program_of(j);
    for (int i = 0; p && i < p->count; i++) {
        const uint64_t fault = f->host->faults[i];
        if (fault == 0) continue;
        f->host->faults[i] = 0;
        if (j->error.code != DCD_OK) continue;
        op_fault_error(&p->calls[i], fault, &j->error);
        j->failed_call = i;
    }
}

/* A call of a list is credited with the list's GPU time in proportion to its bytes. */
void count_job(scheduler *s, const job *j) {
    const program *p = program_of(j);
    const dcd_code code = j->error.code;
    usage *ops = s->setup.stats->ops, *client = j->lane->usage;
    if (code != DCD_OK && p && p->count > 0)
        count_up(&ops[p->calls[j->failed_call < 0 ? 0 : j->failed_call].op].errors[code], 1);
    if (!p || !j->launched_ns || (code != DCD_OK && code != DCD_BAD_INDEX)) return;

    const uint64_t queued = j->launched_ns - j->arrived_ns, ran = j->finished_ns - j->launched_ns;
    count_up(&client->calls, (uint64_t)p->count);
    count_up(&client->bytes, (uint64_t)p->bytes);
    observe(&client->queue, queued);
    observe(&client->gpu, ran);
    for (int i = 0; i < p->count; i++) {
        const op_checked *call = &p->calls[i];
        usage *op = &ops[call->op];
        count_up(&op->calls, 1);
        count_up(&op->bytes, (uint64_t)call->bytes);
        observe(&op->queue, queued);
        observe(&op->gpu, p->bytes > 0 ? (uint64_t)((double)ran * call->bytes / p->bytes) : 0);
    }
}
