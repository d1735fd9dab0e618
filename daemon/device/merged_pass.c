/* The calls' tokens are gathered into one x,
 * multiplied in one launch and scattered to their own outputs. A token's bits do not depend on its
 * company, so each client gets what it would alone. */
#include "daemon/device/merged_pass.h"

#include "daemon/device/launch.h"
#include "daemon/device/loss.h"
#include "proto/layout.h"

#include <stdlib.h>

enum { SCRATCH_ALIGNMENT = 256, MOST_SCRATCH = 16 << 20, REPEATS_TO_RECORD = 8 };
enum { SHARED_TENSORS = 1 << GEMV_W | 1 << GEMV_W_SCALE | 1 << GEMV_ALPHA | 1 << GEMV_BIAS };

/* All that a pass's launches depend on. It is compared as bytes, so it starts as zeros. */
typedef struct pass {
    op_checked call;
    copy_span gather[GEMV_MAX_TOKENS], scatter[GEMV_MAX_TOKENS];
    uint32_t *done; /* which the pass signals itself, or NULL if a client's copies follow it */
} pass;

/* What a lane keeps for the passes that it leads. Clients that meet once tend to meet again, and a
 * graph starts their pass sooner than four launches do. */
typedef struct merge_state {
    char *scratch;
    uint64_t scratch_bytes;
    pass latest, recorded;
    int repeats; /* of `latest` */
    backend_graph *graph;
    stream_workspace
        workspace; /* its own, so that a pass never makes the lane compile anything again */
} merge_state;

static void drop_graph(scheduler *s, merge_state *m) {
    if (!m->graph) return;
    s->api->graph_destroy(m->graph);
    m->graph = NULL;
}

static dcd_code resize_workspace(scheduler *s, lane *l, workspace_size size, dcd_error *error) {
    stream_workspace *w = &l->merge->workspace;
    const uint64_t before = workspace_total(w->size);
    drop_graph(s, l->merge);
    TRY(workspace_resize(w, s->api, l->stream, size, error));
    count_up(&s->setup.stats->workspace_bytes, workspace_total(size) - before);
    return DCD_OK;
}

void merge_forget_lane(scheduler *s, lane *l) {
    if (!l->merge) return;
    resize_workspace(s, l, (workspace_size){0}, NULL);
    s->api->scratch_free(l->stream, l->merge->scratch);
    count_down(&s->setup.stats->workspace_bytes, l->merge->scratch_bytes);
    free(l->merge);
    l->merge = NULL;
}

static uint64_t x_row_bytes(const gemv_shape *shape) {
    return (uint64_t)shape->k * dcd_dtype_size(shape->x_dtype);
}

static uint64_t out_row_bytes(const gemv_shape *shape) {
    return (uint64_t)shape->m * dcd_dtype_size(shape->out_dtype);
}

static uint64_t out_row_pitch(const gemv_shape *shape) {
    return round_up(out_row_bytes(shape), SCRATCH_ALIGNMENT);
}

/* The scratch is not held against the client's workspace, which would fail calls that it could
 * make alone. So it has a small limit of its own. */
bool merge_reserve(scheduler *s, lane *l, const gemv_shape *shape) {
    const uint64_t bytes = GEMV_MAX_TOKENS * (x_row_bytes(shape) + out_row_pitch(shape));
    if (l->merge && l->merge->scratch_bytes >= bytes) return true;
    if (bytes > MOST_SCRATCH || bytes > s->setup.settings->max_workspace) return false;
    merge_forget_lane(s, l);
    void *memory;
    merge_state *m = calloc(1, sizeof *m);
    if (!m || s->api->scratch_alloc(l->stream, bytes, &memory, NULL) != DCD_OK) {
        free(m);
        return false;
    }
    m->scratch = memory;
    m->scratch_bytes = bytes;
    count_up(&s->setup.stats->workspace_bytes, bytes);
    l->merge = m;
    return true;
}

static int by_lane(const job *a, const job *b) { return (a->lane > b->lane) - (a->lane < b->lane); }

static void describe_pass(const lane *l, flight *f, pass *p) {
    DL_SORT(f->jobs, by_lane); /* the same clients make the same pass, however they arrived */
    memset(p, 0, sizeof *p);
    memcpy(&p->call, first_call_of(f->jobs), sizeof p->call);
    gemv_args *all = &p->call.args.gemv;
    const uint64_t x_row = x_row_bytes(&all->shape), out_row = out_row_bytes(&all->shape);
    const uint64_t out_pitch = out_row_pitch(&all->shape);
    all->x.data = l->merge->scratch;
    all->x.stride[1] = (int64_t)x_row;
    all->out.data = l->merge->scratch + GEMV_MAX_TOKENS * x_row;
    all->out.stride[1] = (int64_t)out_pitch;

    int n = 0;
    const job *j;
    p->done = (uint32_t *)&f->device->done;
    DL_FOREACH (f->jobs, j) {
        if (j->after.count > 0) p->done = NULL;
        const gemv_args *own = &first_call_of(j)->args.gemv;
        for (int token = 0; token < own->shape.n; token++, n++) {
            p->gather[n] =
                (copy_span){all->x.data + n * x_row, own->x.data + token * own->x.stride[1], x_row};
            p->scatter[n] = (copy_span){own->out.data + token * own->out.stride[1],
                                        all->out.data + n * out_pitch, out_row};
        }
    }
    all->shape.n = p->call.shape.gemv.n = n;
}

/* A pass has no indices, so nothing is ever written to its fault word. */
static dcd_code enqueue_pass(const scheduler *s, lane *l, const pass *p, call_list *product,
                             dcd_error *error) {
    const int tokens = p->call.shape.gemv.n;
    const launch_site site = {s->api, l->stream, &l->merge->workspace,
                              l->flights[0].device->faults};
    int failed_call;
    TRY(s->api->copy_spans(l->stream, p->gather, tokens, error));
    TRY(call_list_launch(product, &site, &failed_call, error));
    TRY(s->api->copy_spans(l->stream, p->scatter, tokens, error));
    return p->done ? s->api->signal(l->stream, p->done, ALL_DONE, error) : DCD_OK;
}

static bool record_pass(scheduler *s, lane *l, const pass *p, call_list *product) {
    merge_state *m = l->merge;
    backend_graph *graph = NULL;
    if (s->api->capture_begin(l->stream, NULL) != DCD_OK) return false;
    const dcd_code code = enqueue_pass(s, l, p, product, NULL);
    if (s->api->capture_end(l->stream, &graph, NULL) != DCD_OK) return false;
    if (code != DCD_OK) {
        s->api->graph_destroy(graph);
        return false;
    }
    drop_graph(s, m);
    m->graph = graph;
    memcpy(&m->recorded, p, sizeof *p);
    return true;
}

/* Differences in padding can only make equal passes look different. */
static bool same_bytes(const void *a, const void *b) { return memcmp(a, b, sizeof(pass)) == 0; }

/* The lane has nothing else in flight, so its scratch and its graph are free. */
static dcd_code run_pass(scheduler *s, lane *l, const pass *p, dcd_error *error) {
    merge_state *m = l->merge;
    m->repeats = same_bytes(p, &m->latest) ? m->repeats + (m->repeats <= REPEATS_TO_RECORD) : 0;
    memcpy(&m->latest, p, sizeof *p);
    if (m->graph && same_bytes(p, &m->recorded))
        return s->api->graph_launch(l->stream, m->graph, error);
    /* Two clients can name the same memory only if it is published. */
    planned_call call = {.checked = p->call, .context.constants = SHARED_TENSORS};
    memcpy(&call.checked.shape, &p->call.shape, sizeof call.checked.shape);
    call_list product = {.calls = &call, .count = 1};
    int failed_call;
    TRY(call_list_plan(&product, &s->plans, &failed_call, error));
    call.context.lone = false; /* it starts beside the gathering */
    if (!workspace_holds(&m->workspace, product.needs))
        TRY(resize_workspace(s, l, workspace_cover(m->workspace.size, product.needs), error));
    if (m->repeats == REPEATS_TO_RECORD && record_pass(s, l, p, &product))
        return s->api->graph_launch(l->stream, m->graph, error);
    return enqueue_pass(s, l, p, &product, error);
}

static dcd_code launch_pass(scheduler *s, lane *l, const flight *f, const pass *p,
                            dcd_error *error) {
    const job *j;
    DL_FOREACH (f->jobs, j) TRY(launch_copies(s, l, j->before, error));
    TRY(run_pass(s, l, p, error));
    DL_FOREACH (f->jobs, j) TRY(launch_copies(s, l, j->after, error));
    return DCD_OK;
}

void merge_launch(scheduler *s, lane *l, flight *f) {
    dcd_error error;
    pass p;
    describe_pass(l, f, &p);
    const dcd_code code = launch_pass(s, l, f, &p, &error);
    exit_if_device_lost(code, &error);
    if (code == DCD_OK && p.done)
        f->awaited = ALL_DONE;
    else
        launch_signal(s, l, f);
    job *j;
    DL_FOREACH (f->jobs, j) {
        if (code != DCD_OK) j->error = error;
        count_up(&s->setup.stats->merged_calls, 1);
    }
    count_up(&s->setup.stats->merged_passes, 1);
}
