#include "daemon/device/builds.h"

#include "proto/layout.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

/* Of all a lane's spare graphs together. A graph counts as at least so many. */
enum { MAX_SPARE_CALLS = 1 << 17, LEAST_GRAPH_CALLS = 32 };

/* A step, compiled for some sizes. */
typedef struct sized_graph {
    dcd_sizes sizes;
    compiled compiled;
    step *step;
    bool spare;
    UT_hash_handle hh;
    struct sized_graph *prev, *next; /* among the lane's spare ones */
} sized_graph;

typedef struct built_step {
    sized_graph *graphs;
    workspace_size needs; /* of all sizes that it has been compiled for */
    slab_mapping faults;  /* of a step that overlaps, which cannot use one flight's */
} built_step;

launch_site build_site(const scheduler *s, const step *st, lane *l) {
    return (launch_site){s->api, l->stream, &l->workspace,
                         st->overlaps ? (uint64_t *)st->built->faults.device
                                      : l->flights[0].device->faults};
}

uint64_t *build_faults(const step *st, const lane *l) {
    return st->overlaps ? (uint64_t *)st->built->faults.host : l->flights[0].host->faults;
}

static sized_graph *find_graph(const step *st, dcd_sizes sizes) {
    sized_graph *found = NULL;
    if (st->built) HASH_FIND(hh, st->built->graphs, &sizes, sizeof sizes, found);
    return found;
}

dcd_code build_find(scheduler *s, job *j) {
    lane *l = j->lane;
    if (j->step) {
        sized_graph *g = find_graph(j->step, j->sizes);
        if (!g) return program_check_sizes(j->step->program, j->sizes, &j->error);
        if (g->spare) {
            DL_DELETE(l->spare_graphs, g);
            DL_APPEND(l->spare_graphs, g);
        }
        if (!j->profile) j->compiled = &g->compiled;
    } else if (j->calls) {
        if (!j->planned) TRY(call_list_plan(j->calls, &s->plans, &j->failed_call, &j->error));
        j->planned = true;
        if (!workspace_holds(&l->workspace, j->calls->needs)) return DCD_OK;
        l->calls_need = workspace_cover(l->calls_need, j->calls->needs);
    }
    j->ready = l->stream && !j->profile;
    return DCD_OK;
}

static int graph_calls(const step *st) { return MAX(st->program->count, LEAST_GRAPH_CALLS); }

static void drop_graph(scheduler *s, lane *l, sized_graph *g) {
    s->api->graph_destroy(g->compiled.graph);
    if (g->spare) {
        DL_DELETE(l->spare_graphs, g);
        l->spare_calls -= graph_calls(g->step);
    }
    HASH_DEL(g->step->built->graphs, g); /* NOLINT(clang-analyzer-core.NullDereference): in it */
    free(g);
}

static void drop_graphs(scheduler *s, lane *l, step *st) {
    if (!st->built) return;
    sized_graph *g, *next;
    HASH_ITER (hh, st->built->graphs, g, next) drop_graph(s, l, g);
}

static void unbuild(scheduler *s, lane *l, step *st) {
    drop_graphs(s, l, st);
    if (st->built && st->built->faults.host) s->api->slab_destroy(&st->built->faults);
    free(st->built);
    st->built = NULL;
}

static workspace_size steps_need(const lane *l) {
    workspace_size needs = {0};
    for (const step *st = l->steps; st; st = st->hh.next)
        if (st->built) needs = workspace_cover(needs, st->built->needs);
    return needs;
}

static dcd_code resize_workspace(scheduler *s, lane *l, workspace_size size, dcd_error *error) {
    const uint64_t before = workspace_total(l->workspace.size);
    TRY(workspace_resize(&l->workspace, s->api, l->stream, size, error));
    count_up(&s->setup.stats->workspace_bytes, workspace_total(size) - before);
    if (before == 0) return DCD_OK;
    for (step *st = l->steps; st; st = st->hh.next) drop_graphs(s, l, st);
    return s->api->stream_wait(l->stream, error); /* which gives the old memory back */
}

static dcd_code make_room(scheduler *s, lane *l, workspace_size needs, dcd_error *error) {
    if (workspace_holds(&l->workspace, needs)) return DCD_OK;
    const uint64_t limit = s->setup.settings->max_workspace;
    const workspace_size least = workspace_cover(steps_need(l), needs);
    if (workspace_total(least) > limit)
        return fail(error, DCD_LIMIT,
                    "this needs %" PRIu64 " bytes of workspace, and --max-workspace is %" PRIu64,
                    workspace_total(least), limit);
    if (workspace_total(workspace_cover(least, l->calls_need)) > limit)
        l->calls_need = (workspace_size){0};
    return resize_workspace(s, l, workspace_cover(least, l->calls_need), error);
}

static dcd_code start_step(scheduler *s, step *st, dcd_error *error) {
    if (!st->built) st->built = calloc(1, sizeof *st->built);
    if (!st->built) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a step");
    if (!st->overlaps && st->program->count > MAX_CALLS)
        return fail(error, DCD_LIMIT, "got %d calls, and a step may have %d", st->program->count,
                    MAX_CALLS);
    slab_mapping *faults = &st->built->faults;
    if (!st->overlaps || faults->host) return DCD_OK;
    const uint64_t bytes = ((uint64_t)st->program->count + 1) * sizeof(uint64_t);
    TRY(s->api->slab_create(MEMORY_HOST, round_up(bytes, s->setup.device->slab_unit), faults,
                            error));
    memset(faults->host, 0, bytes);
    return DCD_OK;
}

static dcd_code add_graph(scheduler *s, job *j, dcd_sizes sizes, bool spare) {
    lane *l = j->lane;
    step *st = j->step;
    if (find_graph(st, sizes)) return DCD_OK;
    while (spare && l->spare_graphs && l->spare_calls + graph_calls(st) > MAX_SPARE_CALLS)
        drop_graph(s, l, l->spare_graphs); /* NOLINT(clang-analyzer-unix.Malloc): it is unlisted */
    sized_graph *g = calloc(1, sizeof *g);
    if (!g) return fail(&j->error, DCD_OUT_OF_MEMORY, "no host memory for a step");
    const launch_site site = build_site(s, st, l);
    uint32_t *flag = st->overlaps ? NULL : (uint32_t *)&l->flights[0].device->done;
    const dcd_code code = program_compile(st->program, sizes, &s->plans, &site, flag, GRAPH_DONE,
                                          &g->compiled, &j->failed_call, &j->error);
    if (code != DCD_OK) {
        free(g);
        return code;
    }
    g->sizes = sizes;
    g->step = st;
    g->spare = spare;
    HASH_ADD(hh, st->built->graphs, sizes, sizeof g->sizes, g);
    if (!spare) return DCD_OK;
    DL_APPEND(l->spare_graphs, g);
    l->spare_calls += graph_calls(st);
    return DCD_OK;
}

/* All sizes are measured before any is compiled, so the workspace is replaced at most once. */
static dcd_code build_step(scheduler *s, job *j) {
    step *st = j->step;
    const program *p = st->program;
    const dcd_sizes wanted = j->kind == JOB_RUN ? j->sizes : p->most;
    const bool wants = j->kind == JOB_RUN || st->size_count == 0;
    TRY(start_step(s, st, &j->error));
    workspace_size needs = st->built->needs;
    for (int i = 0; i < st->size_count; i++)
        if (!find_graph(st, st->sizes[i]))
            TRY(program_measure(p, st->sizes[i], &s->plans, &needs, &j->failed_call, &j->error));
    if (wants) TRY(program_measure(p, wanted, &s->plans, &needs, &j->failed_call, &j->error));
    TRY(make_room(s, j->lane, needs, &j->error));
    st->built->needs = needs;
    for (int i = 0; i < st->size_count; i++) TRY(add_graph(s, j, st->sizes[i], false));
    const bool largest = wanted.tokens == p->most.tokens && wanted.sequences == p->most.sequences;
    return wants ? add_graph(s, j, wanted, !largest) : DCD_OK;
}

/* Not for a small gain, since the other steps would have to be compiled again. */
static void shrink_workspace(scheduler *s, lane *l) {
    const workspace_size needs = workspace_cover(steps_need(l), l->calls_need);
    if (2 * workspace_total(needs) < workspace_total(l->workspace.size))
        resize_workspace(s, l, needs, NULL);
}

dcd_code build_for(scheduler *s, job *j) {
    lane *l = j->lane;
    if (!l->stream) TRY(s->api->stream_create(&l->stream, &j->error));
    if (!j->step) return j->calls ? make_room(s, l, j->calls->needs, &j->error) : DCD_OK;
    if (j->kind == JOB_RUN) return build_step(s, j);
    HASH_ADD(hh, l->steps, number, sizeof j->step->number, j->step);
    const dcd_code code = build_step(s, j);
    if (code != DCD_OK) build_remove_step(s, l, j->step);
    return code;
}

void build_remove_step(scheduler *s, lane *l, step *st) {
    HASH_DEL(l->steps, st);
    unbuild(s, l, st);
    shrink_workspace(s, l);
}

void build_close_lane(scheduler *s, lane *l) {
    for (step *st = l->steps; st; st = st->hh.next) unbuild(s, l, st);
    HASH_CLEAR(hh, l->steps);
    if (!l->stream) return;
    resize_workspace(s, l, (workspace_size){0}, NULL);
    s->api->stream_destroy(l->stream);
}
