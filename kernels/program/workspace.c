#include "kernels/program/workspace.h"

#include "proto/layout.h"

#include <sys/param.h>

workspace_size workspace_size_of(const op_plan *plan) {
    const uint64_t zeroed = round_up(plan->zeroed_bytes, WORKSPACE_ALIGNMENT);
    return (workspace_size){zeroed, round_up(plan->workspace_bytes, WORKSPACE_ALIGNMENT) - zeroed,
                            0};
}

workspace_size workspace_cover(workspace_size a, workspace_size b) {
    return (workspace_size){MAX(a.zeroed, b.zeroed), MAX(a.scratch, b.scratch),
                            MAX(a.temporaries, b.temporaries)};
}

uint64_t workspace_total(workspace_size size) {
    return size.zeroed + size.scratch + size.temporaries;
}

bool workspace_holds(const stream_workspace *w, workspace_size needs) {
    return workspace_total(workspace_cover(w->size, needs)) == workspace_total(w->size);
}

dcd_code workspace_resize(stream_workspace *w, const backend *api, backend_stream *stream,
                          workspace_size size, dcd_error *error) {
    void *memory = NULL;
    if (workspace_total(size))
        TRY(api->scratch_alloc(stream, workspace_total(size), &memory, error));
    if (w->memory) api->scratch_free(stream, w->memory);
    *w = (stream_workspace){memory, size};
    return DCD_OK;
}

void *workspace_for(const stream_workspace *w, const op_plan *plan) {
    if (plan->workspace_bytes == 0) return NULL;
    return w->memory + (w->size.zeroed - workspace_size_of(plan).zeroed);
}

char *workspace_temporaries(const stream_workspace *w) {
    return w->size.temporaries ? w->memory + w->size.zeroed + w->size.scratch : NULL;
}
