/* Private to this folder: the open device, and the functions that fill the `backend` table. */
#ifndef DECODED_KERNELS_GPU_GPU_H
#define DECODED_KERNELS_GPU_GPU_H

#include "kernels/gpu/runtime.h"

/* Written by `open`, and constant afterwards. */
typedef struct gpu_device {
    bool open;
    device_info info;
    gpu_pool *pool;
    backend_stream *idle; /* never given work, so an error on it is the whole device's */
} gpu_device;

extern gpu_device gpu;

dcd_code gpu_open(int ordinal, device_info *device, dcd_error *error);
/* Makes the open device the calling thread's. Every entry point starts with it. */
dcd_code gpu_enter(dcd_error *error);
/* gpu_check for a call on a client's handle or descriptor. Drivers answer those with all kinds of
 * codes, so it is bad_argument unless memory ran out or the device really is lost. */
dcd_code gpu_check_foreign(gpu_status status, const char *what, dcd_error *error);

dcd_code gpu_slab_create(memory_kind kind, uint64_t size, slab_mapping *slab, dcd_error *error);
dcd_code gpu_slab_adopt(memory_kind kind, int fd, uint64_t size, slab_mapping *slab,
                        dcd_error *error);
void gpu_slab_destroy(slab_mapping *slab);
dcd_code gpu_ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base, uint64_t *size,
                      dcd_error *error);
void gpu_ipc_close(char *base);

dcd_code gpu_stream_create(backend_stream **stream, dcd_error *error);
void gpu_stream_destroy(backend_stream *stream);
dcd_code gpu_stream_wait(backend_stream *stream, dcd_error *error);
dcd_code gpu_stream_health(backend_stream *stream, dcd_error *error);
dcd_code gpu_scratch_alloc(backend_stream *stream, uint64_t bytes, void **memory, dcd_error *error);
void gpu_scratch_free(backend_stream *stream, void *memory);
dcd_code gpu_copy(backend_stream *stream, void *dst, const void *src, uint64_t bytes,
                  dcd_error *error);
dcd_code gpu_copy_spans(backend_stream *stream, const copy_span *spans, int count,
                        dcd_error *error);
dcd_code gpu_zero(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error);
dcd_code gpu_zero_counters(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error);
dcd_code gpu_signal(backend_stream *stream, uint32_t *flag, uint32_t value, dcd_error *error);
dcd_code gpu_stamp(backend_stream *stream, uint64_t *time, dcd_error *error);
dcd_code gpu_capture_begin(backend_stream *stream, dcd_error *error);
dcd_code gpu_capture_end(backend_stream *stream, backend_graph **graph, dcd_error *error);
dcd_code gpu_graph_launch(backend_stream *stream, backend_graph *graph, dcd_error *error);
void gpu_graph_destroy(backend_graph *graph);

#endif
