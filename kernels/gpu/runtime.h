/* What a GPU runtime must provide. The logic of kernels/backend.h is written once, in this folder,
 * on top of a table whose entries are each one or two of the vendor's calls. */
#ifndef DECODED_KERNELS_GPU_RUNTIME_H
#define DECODED_KERNELS_GPU_RUNTIME_H

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int gpu_status;          /* the runtime's own code; 0 is success */
typedef uint64_t gpu_allocation; /* physical device memory, which has no address until mapped */
typedef struct gpu_pool gpu_pool;
typedef struct gpu_recording gpu_recording; /* a captured graph, not yet ready to launch */

typedef struct gpu_runtime {
    const char *name;

    /* device_error for a status that means the context is lost; never DCD_OK. */
    dcd_code (*status_code)(gpu_status status);
    const char *(*status_text)(gpu_status status);

    /* Starts the runtime, and refuses a device that the kernels cannot run on. */
    dcd_code (*start)(int ordinal, device_info *device, dcd_error *error);
    gpu_status (*bind_thread)(int ordinal);

    gpu_status (*allocation_create)(int ordinal, uint64_t size, gpu_allocation *allocation);
    gpu_status (*allocation_export)(gpu_allocation allocation, int *fd);
    gpu_status (*allocation_import)(int fd, gpu_allocation *allocation);
    gpu_status (*allocation_device)(gpu_allocation allocation, int *ordinal); /* -1: the host's */
    gpu_status (*allocation_release)(gpu_allocation allocation);              /* mappings keep it */
    gpu_status (*address_reserve)(uint64_t size, char **address);
    gpu_status (*address_free)(char *address, uint64_t size);
    gpu_status (*map)(char *address, uint64_t size, gpu_allocation allocation);
    gpu_status (*allow_access)(int ordinal, char *address, uint64_t size);
    gpu_status (*unmap)(char *address, uint64_t size);

    gpu_status (*host_pin)(char *host, uint64_t size);
    gpu_status (*host_device_address)(char *host, char **device);
    gpu_status (*host_unpin)(char *host);

    gpu_status (*ipc_open)(const uint8_t handle[IPC_HANDLE_BYTES], char **base);
    gpu_status (*address_range)(char *address, char **start, uint64_t *size);
    gpu_status (*ipc_close)(char *base);

    /* A pool gives back what is free in it whenever a stream is waited for, and never makes one
     * stream wait for another. */
    gpu_status (*pool_create)(int ordinal, gpu_pool **pool);
    gpu_status (*pool_alloc)(gpu_pool *pool, backend_stream *stream, uint64_t bytes, void **memory);
    gpu_status (*pool_free)(backend_stream *stream, void *memory);

    gpu_status (*stream_create)(backend_stream **stream);
    gpu_status (*stream_destroy)(backend_stream *stream);
    gpu_status (*stream_wait)(backend_stream *stream);
    gpu_status (*stream_query)(backend_stream *stream); /* 0 also while work is pending */
    gpu_status (*copy)(backend_stream *stream, void *dst, const void *src, uint64_t bytes);
    gpu_status (*zero)(backend_stream *stream, void *dst, uint64_t bytes);

    gpu_status (*capture_begin)(backend_stream *stream); /* of this thread alone */
    gpu_status (*capture_end)(backend_stream *stream, gpu_recording **recording);
    gpu_status (*recording_destroy)(gpu_recording *recording);
    gpu_status (*graph_create)(gpu_recording *recording, backend_graph **graph);
    gpu_status (*graph_upload)(backend_stream *stream, backend_graph *graph);
    gpu_status (*graph_launch)(backend_stream *stream, backend_graph *graph);
    gpu_status (*graph_destroy)(backend_graph *graph);
} gpu_runtime;

/* Each back end's library defines this. */
extern const gpu_runtime vendor_runtime;

/* The kernels behind the functions of the same names in `backend`; see stream_kernels.cu. */
dcd_code gpu_prepare_stream_kernels(const device_info *device, dcd_error *error);
dcd_code gpu_launch_copy_spans(backend_stream *stream, const copy_span *spans, int count,
                               dcd_error *error);
dcd_code gpu_launch_zero(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error);
dcd_code gpu_launch_signal(backend_stream *stream, uint32_t *flag, uint32_t value,
                           dcd_error *error);
dcd_code gpu_launch_stamp(backend_stream *stream, uint64_t *time, dcd_error *error);

/* DCD_OK for success; otherwise the status's code, with "WHAT: the runtime's text". */
dcd_code gpu_check(gpu_status status, const char *what, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
