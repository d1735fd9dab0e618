/* Streams, and what they carry besides ops: scratch memory, copies, signals and graphs. */
#include "kernels/gpu/gpu.h"

dcd_code gpu_stream_create(backend_stream **stream, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_check(vendor_runtime.stream_create(stream), "creating a stream", error);
}

void gpu_stream_destroy(backend_stream *stream) {
    gpu_stream_wait(stream, NULL);
    vendor_runtime.stream_destroy(stream);
}

dcd_code gpu_stream_wait(backend_stream *stream, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_check(vendor_runtime.stream_wait(stream), "waiting for the GPU", error);
}

dcd_code gpu_stream_health(backend_stream *stream, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_check(vendor_runtime.stream_query(stream), "running on the GPU", error);
}

dcd_code gpu_scratch_alloc(backend_stream *stream, uint64_t bytes, void **memory,
                           dcd_error *error) {
    TRY(gpu_enter(error));
    void *taken = NULL;
    TRY(gpu_check(vendor_runtime.pool_alloc(gpu.pool, stream, bytes ? bytes : 1, &taken),
                  "allocating scratch memory", error));
    const dcd_code code = gpu_zero(stream, taken, bytes, error);
    if (code != DCD_OK) {
        gpu_scratch_free(stream, taken);
        return code;
    }
    *memory = taken;
    return DCD_OK;
}

void gpu_scratch_free(backend_stream *stream, void *memory) {
    if (!memory) return;
    gpu_enter(NULL);
    vendor_runtime.pool_free(stream, memory);
}

dcd_code gpu_copy(backend_stream *stream, void *dst, const void *src, uint64_t bytes,
                  dcd_error *error) {
    TRY(gpu_enter(error));
    if (bytes == 0) return DCD_OK;
    return gpu_check(vendor_runtime.copy(stream, dst, src, bytes), "copying memory", error);
}

dcd_code gpu_copy_spans(backend_stream *stream, const copy_span *spans, int count,
                        dcd_error *error) {
    TRY(gpu_enter(error));
    if (count < 0 || count > MAX_COPY_SPANS)
        return fail(error, DCD_BAD_ARGUMENT, "one launch copies up to %d spans, not %d",
                    MAX_COPY_SPANS, count);
    return gpu_launch_copy_spans(stream, spans, count, error);
}

dcd_code gpu_zero(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error) {
    TRY(gpu_enter(error));
    if (bytes == 0) return DCD_OK;
    return gpu_check(vendor_runtime.zero(stream, dst, bytes), "zeroing memory", error);
}

dcd_code gpu_zero_counters(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error) {
    TRY(gpu_enter(error));
    return bytes ? gpu_launch_zero(stream, dst, bytes, error) : DCD_OK;
}

dcd_code gpu_signal(backend_stream *stream, uint32_t *flag, uint32_t value, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_launch_signal(stream, flag, value, error);
}

dcd_code gpu_stamp(backend_stream *stream, uint64_t *time, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_launch_stamp(stream, time, error);
}

dcd_code gpu_capture_begin(backend_stream *stream, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_check(vendor_runtime.capture_begin(stream), "starting a capture", error);
}

dcd_code gpu_capture_end(backend_stream *stream, backend_graph **graph, dcd_error *error) {
    TRY(gpu_enter(error));
    gpu_recording *recording = NULL;
    TRY(gpu_check(vendor_runtime.capture_end(stream, &recording), "ending a capture", error));
    backend_graph *created = NULL;
    gpu_status status = vendor_runtime.graph_create(recording, &created);
    vendor_runtime.recording_destroy(recording);
    TRY(gpu_check(status, "building a graph", error));
    /* Otherwise the first launch pays for the upload. */
    status = vendor_runtime.graph_upload(stream, created);
    if (status != 0) vendor_runtime.graph_destroy(created);
    TRY(gpu_check(status, "uploading a graph", error));
    *graph = created;
    return DCD_OK;
}

dcd_code gpu_graph_launch(backend_stream *stream, backend_graph *graph, dcd_error *error) {
    TRY(gpu_enter(error));
    return gpu_check(vendor_runtime.graph_launch(stream, graph), "launching a graph", error);
}

void gpu_graph_destroy(backend_graph *graph) {
    if (!graph) return;
    gpu_enter(NULL);
    vendor_runtime.graph_destroy(graph);
}
