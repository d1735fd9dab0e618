#include "kernels/program/profile.h"

#include "proto/layout.h"

#include <stdlib.h>

/* Where one call's findings lie in the notes, which begin with the clock's readings. */
typedef struct probe {
    int start, end; /* readings */
    uint64_t
        values; /* the offset of a copy of the tensor that its cost depends on; 0 without one */
    const void *source;
    uint64_t bytes;
    bool constant; /* so it can be copied before the first call, where that delays none */
} probe;

typedef struct profiler {
    const program *program;
    dcd_sizes sizes;
    const launch_site *site;
    call_list list;
    probe *probes;
    char *notes, *device_notes;
    uint64_t note_bytes;
    int readings;
    backend_graph *graph;
} profiler;

static void place_probes(profiler *f) {
    const program *p = f->program;
    f->note_bytes = (2 * (uint64_t)p->count + 1) * sizeof(uint64_t);
    for (int i = 0; i < p->count; i++) {
        const op_call call =
            program_call_at(p, i, f->sizes, workspace_temporaries(f->site->workspace));
        const int tensor = cost_depends_on(&call);
        if (tensor < 0 || f->list.calls[i].checked.empty) continue;
        f->probes[i] = (probe){.values = f->note_bytes,
                               .source = call.tensors[tensor].data,
                               .bytes = (uint64_t)dcd_layout_span(&call.tensors[tensor].layout),
                               .constant = p->constants[i] >> tensor & 1};
        f->note_bytes += f->probes[i].bytes;
    }
}

static dcd_code read_clock(profiler *f, dcd_error *error) {
    return f->site->api->stamp(f->site->stream, (uint64_t *)f->device_notes + f->readings++, error);
}

static dcd_code copy_values(const profiler *f, const probe *at, dcd_error *error) {
    const copy_span span = {f->device_notes + at->values, at->source, at->bytes};
    return f->site->api->copy_spans(f->site->stream, &span, 1, error);
}

static dcd_code launch_calls(profiler *f, int *failed_call, dcd_error *error) {
    for (const probe *at = f->probes; at < f->probes + f->list.count; at++)
        if (at->values && at->constant) TRY(copy_values(f, at, error));
    TRY(read_clock(f, error));
    for (int i = 0; i < f->list.count; i++) {
        probe *at = &f->probes[i];
        if (at->values && !at->constant) {
            TRY(copy_values(f, at, error));
            TRY(read_clock(f, error));
        }
        call_list one = {.calls = &f->list.calls[i], .count = 1};
        launch_site site = *f->site;
        site.faults += i;
        const dcd_code code = call_list_launch(&one, &site, failed_call, error);
        if (code != DCD_OK) *failed_call = i;
        TRY(code);
        at->start = f->readings - 1;
        at->end = f->readings;
        TRY(read_clock(f, error));
    }
    return DCD_OK;
}

static dcd_code run(profiler *f, int *failed_call, dcd_error *error) {
    const backend *api = f->site->api;
    backend_stream *stream = f->site->stream;
    f->probes = calloc((size_t)f->list.count + 1, sizeof *f->probes);
    if (f->probes) place_probes(f);
    f->notes = f->probes ? malloc(f->note_bytes) : NULL;
    if (!f->notes) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a profile");
    TRY(api->scratch_alloc(stream, f->note_bytes, (void **)&f->device_notes, error));
    TRY(api->capture_begin(stream, error));
    const dcd_code code = launch_calls(f, failed_call, error);
    const dcd_code ended = api->capture_end(stream, &f->graph, code == DCD_OK ? error : NULL);
    TRY(code);
    TRY(ended);
    TRY(api->graph_launch(stream, f->graph, error));
    return api->copy(stream, f->notes, f->device_notes, f->note_bytes, error);
}

static void read_notes(const profiler *f, call_profile *found) {
    const uint64_t *clock = (const uint64_t *)f->notes;
    for (int i = 0; i < f->list.count; i++) {
        const probe *at = &f->probes[i];
        const op_checked *checked = &f->list.calls[i].checked;
        const op_call call = program_call_at(f->program, i, f->sizes, NULL);
        const int32_t *values = at->values ? (const int32_t *)(f->notes + at->values) : NULL;
        found[i] = (call_profile){.ns = clock[at->end] - clock[at->start]};
        if (!checked->empty) found[i].cost = cost_of(&call, checked, values);
    }
}

dcd_code program_profile(const program *p, dcd_sizes sizes, planner *plans, const launch_site *site,
                         call_profile *found, int *failed_call, dcd_error *error) {
    profiler f = {.program = p, .sizes = sizes, .site = site};
    char *temporaries = workspace_temporaries(site->workspace);
    dcd_code code = program_list(p, sizes, temporaries, plans, &f.list, failed_call, error);
    if (code == DCD_OK) code = run(&f, failed_call, error);
    if (f.device_notes) site->api->scratch_free(site->stream, f.device_notes);
    const dcd_code waited = site->api->stream_wait(site->stream, code == DCD_OK ? error : NULL);
    if (code == DCD_OK) code = waited;
    if (code == DCD_OK) read_notes(&f, found);
    if (f.graph) site->api->graph_destroy(f.graph);
    call_list_free(&f.list);
    free(f.probes);
    free(f.notes);
    return code;
}
