/* The CPU's streams and graphs. All but `cpu_enqueue` are as in kernels/backend.h. */
#ifndef DECODED_KERNELS_CPU_STREAM_H
#define DECODED_KERNELS_CPU_STREAM_H

#include "kernels/backend.h"

typedef void task_function(const void *payload);

/* Calls `run` on a copy of the payload after the stream's earlier work, or records that call. */
dcd_code cpu_enqueue(backend_stream *stream, task_function *run, const void *payload, size_t bytes,
                     dcd_error *error);

dcd_code cpu_stream_create(backend_stream **created, dcd_error *error);
void cpu_stream_destroy(backend_stream *stream);
dcd_code cpu_stream_wait(backend_stream *stream, dcd_error *error);

dcd_code cpu_scratch_alloc(backend_stream *stream, uint64_t bytes, void **memory, dcd_error *error);
void cpu_scratch_free(backend_stream *stream, void *memory);

dcd_code cpu_capture_begin(backend_stream *stream, dcd_error *error);
dcd_code cpu_capture_end(backend_stream *stream, backend_graph **graph, dcd_error *error);
dcd_code cpu_graph_launch(backend_stream *stream, backend_graph *graph, dcd_error *error);
void cpu_graph_destroy(backend_graph *graph);

#endif
