/* The one piece of memory that all calls and programs of a stream share:
 *
 *     | zeroed | scratch | temporaries |
 *
 * A call's own workspace starts so far before `scratch` that its zeroed bytes, and only those, lie
 * in `zeroed`. Every call leaves them zero, so no call has to clear anything for the next. */
#ifndef DECODED_KERNELS_PROGRAM_WORKSPACE_H
#define DECODED_KERNELS_PROGRAM_WORKSPACE_H

#include "kernels/backend.h"

enum { WORKSPACE_ALIGNMENT = 256 };

/* Each is a multiple of the alignment. */
typedef struct workspace_size {
    uint64_t zeroed, scratch, temporaries;
} workspace_size;

workspace_size workspace_size_of(const op_plan *plan);
/* The least that serves both. */
workspace_size workspace_cover(workspace_size a, workspace_size b);
uint64_t workspace_total(workspace_size size);

/* All zeros is one with no memory. */
typedef struct stream_workspace {
    char *memory;
    workspace_size size;
} stream_workspace;

bool workspace_holds(const stream_workspace *w, workspace_size needs);
/* Replaces the memory, in the stream's order, so graphs that use the old may not run again. A size
 * of zeros frees it, and cannot fail. After a failure it is as it was. */
dcd_code workspace_resize(stream_workspace *w, const backend *api, backend_stream *stream,
                          workspace_size size, dcd_error *error);
/* op_context.workspace for a plan that it holds. */
void *workspace_for(const stream_workspace *w, const op_plan *plan);
char *workspace_temporaries(const stream_workspace *w);

#endif
