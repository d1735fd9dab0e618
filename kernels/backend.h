/* The one interface of the CPU, CUDA and HIP back ends: memory, streams and a kernel for each op.
 *
 * A process opens one device of a back end. After that any thread may call any function, but a
 * stream is used by one thread at a time. Functions that take a stream only enqueue: work on a
 * stream runs in order, and work on different streams may overlap. DCD_DEVICE_ERROR means that the
 * device is lost to this process; every other error leaves it usable. */
#ifndef DECODED_KERNELS_BACKEND_H
#define DECODED_KERNELS_BACKEND_H

#include "proto/ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { BACKEND_ABI = 2, IPC_HANDLE_BYTES = 64, PLAN_CHOICE_BYTES = 256, MAX_COPY_SPANS = 16 };

typedef struct backend_stream backend_stream; /* on a GPU, the runtime's own stream handle */
typedef struct backend_graph backend_graph;

typedef struct device_info {
    char name[128];
    char uuid[48]; /* "GPU-xxxxxxxx-..." as the vendor's tools print it; "" on the CPU */
    char arch[32];
    int32_t ordinal;
    int32_t processors;   /* SMs, compute units or threads */
    int32_t shared_bytes; /* the most shared memory a block can have */
    uint64_t memory_bytes, cache_bytes;
    uint64_t memory_rate;           /* bytes a second that its memory is rated for; 0 if unknown */
    uint64_t slab_unit;             /* a slab's size is a multiple of this */
    bool ipc_imports, device_slabs; /* what the runtime can do */
} device_info;

typedef enum memory_kind {
    MEMORY_DEVICE,
    MEMORY_HOST /* a memfd, pinned so that kernels can use it */
} memory_kind;

/* Memory that is a file descriptor. A memfd is sealed against shrinking and growing. */
typedef struct slab_mapping {
    int fd; /* close-on-exec; owned by the mapping */
    memory_kind kind;
    uint64_t size;
    char *device; /* the address for kernels and copies */
    char *host;   /* NULL unless the host can address it */
} slab_mapping;

typedef struct copy_span {
    void *dst;
    const void *src;
    uint64_t bytes;
} copy_span;

typedef struct op_plan {
    /* All calls of a stream share one workspace, aligned to 256 bytes. So a kernel touches it only
     * after its wait for the previous kernel, and finds anything there, except in the first
     * `zeroed_bytes` (for counters). It finds zeros in those and leaves zeros, whatever its indices
     * hold. Unless they are the whole, they are a multiple of 256. They cost a call in the user's
     * own process a launch. Elsewhere, a kernel may tell its own words from old ones by a
     * mark of NaNs that no arithmetic makes, which it wipes again. */
    uint64_t workspace_bytes, zeroed_bytes;
    uint64_t choice[PLAN_CHOICE_BYTES / 8]; /* the back end's own; plain data */
} op_plan;

typedef struct op_context {
    backend_stream *stream;
    void *workspace;
    uint64_t *fault; /* see FAULT_WORD; a `device` address of host memory, or device memory */
    /* Bit i says that no kernel that may still be running writes tensor i (in the order of the
     * op's declaration), so a dependent launch may read it before it waits for the previous
     * kernel. Writing, and reading anything else, come after the wait. 0 is always right. */
    uint32_t constants;
    bool lone; /* the only call of its list, so it has no neighbours but other streams' kernels */
} op_context;

typedef struct op_kernel {
    dcd_code (*plan)(const device_info *device, const op_shape *shape, op_plan *plan,
                     dcd_error *error);
    /* Allocates nothing, never waits and reads no tensor on the host, so it can be captured.
     * `plan` and `args` need not outlive the call. */
    dcd_code (*launch)(const op_plan *plan, const op_args *args, const op_context *context,
                       dcd_error *error);
} op_kernel;

/* One call of a list, ready to launch. */
typedef struct planned_call {
    op_checked checked; /* if it is `empty`, the rest means nothing */
    op_plan plan;
    op_context context;
    bool independent; /* neither it nor the call before it touches what the other writes */
} planned_call;

typedef struct backend {
    int abi;
    const char *name;

    /* DCD_NO_DEVICE if the machine has no such GPU; DCD_DEVICE_ERROR if it has one that fails. */
    dcd_code (*open)(int ordinal, device_info *device, dcd_error *error);

    /* These block. A new slab's contents are unspecified. `slab_adopt` takes the descriptor only
     * on success, and proves that it is memory of that kind and size. */
    dcd_code (*slab_create)(memory_kind kind, uint64_t size, slab_mapping *slab, dcd_error *error);
    dcd_code (*slab_adopt)(memory_kind kind, int fd, uint64_t size, slab_mapping *slab,
                           dcd_error *error);
    void (*slab_destroy)(slab_mapping *slab);
    /* Another process's allocation, whole: `size` comes from the driver. */
    dcd_code (*ipc_open)(const uint8_t handle[IPC_HANDLE_BYTES], char **base, uint64_t *size,
                         dcd_error *error);
    void (*ipc_close)(char *base);

    dcd_code (*stream_create)(backend_stream **stream, dcd_error *error);
    void (*stream_destroy)(backend_stream *stream); /* waits for its work */
    dcd_code (*stream_wait)(backend_stream *stream, dcd_error *error);
    /* Does not block. DCD_OK whether or not work is pending, unless the device has failed. */
    dcd_code (*stream_health)(backend_stream *stream, dcd_error *error);

    /* Private, zeroed device memory, usable by later work on the stream. Not during a capture. */
    dcd_code (*scratch_alloc)(backend_stream *stream, uint64_t bytes, void **memory,
                              dcd_error *error);
    /* After the stream's work. The device has the memory back once the stream is next waited for.
     */
    void (*scratch_free)(backend_stream *stream, void *memory);

    /* Either side is a `device` address or ordinary host memory that stays until the copy ends.
     * Here and in `copy_spans`, the two sides do not overlap. */
    dcd_code (*copy)(backend_stream *stream, void *dst, const void *src, uint64_t bytes,
                     dcd_error *error);
    /* Up to MAX_COPY_SPANS small copies between `device` addresses, in one launch. */
    dcd_code (*copy_spans)(backend_stream *stream, const copy_span *spans, int count,
                           dcd_error *error);
    dcd_code (*zero)(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error);
    /* The same for a plan's `zeroed_bytes`. It is a kernel like an op's, so the kernel after it may
     * start as early as it would without it, and must wait before it touches them. */
    dcd_code (*zero_counters)(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error);
    /* Stores `value` at the `device` address of host memory, once the host can see all that
     * earlier work on the stream wrote. */
    dcd_code (*signal)(backend_stream *stream, uint32_t *flag, uint32_t value, dcd_error *error);
    /* Stores the device's clock, in nanoseconds, once earlier work on the stream has ended. The
     * kernel after it may start as early as it would without it. */
    dcd_code (*stamp)(backend_stream *stream, uint64_t *time, dcd_error *error);

    /* Between these two, the stream records copies and launches and runs none. `capture_end`
     * always ends the capture. Other threads are not affected. */
    dcd_code (*capture_begin)(backend_stream *stream, dcd_error *error);
    dcd_code (*capture_end)(backend_stream *stream, backend_graph **graph, dcd_error *error);
    /* A graph starts once all earlier work on the stream has ended. */
    dcd_code (*graph_launch)(backend_stream *stream, backend_graph *graph, dcd_error *error);
    /* Its launches must have ended, or have stored the signal that is their last node. */
    void (*graph_destroy)(backend_graph *graph);

    /* May be NULL. Sees each call of a list with all that follow it, and may launch the first
     * `*joined` of them in a way of its own, under the rules of op_kernel.launch. If it leaves 0
     * there, the first call gets its own kernel. */
    dcd_code (*join)(const planned_call *calls, int count, int *joined, dcd_error *error);

    /* None is NULL. The plan of an op that the back end lacks answers DCD_UNSUPPORTED. */
    const op_kernel *kernels[OP_COUNT];
} backend;

/* "cpu", or "cuda" and "hip" from libdecoded_NAME.so, which lies beside the calling library or in
 * ../lib from the program, and exports `const backend *decoded_backend(void)`.
 * DCD_UNSUPPORTED if this build has no such library. */
dcd_code backend_load(const char *name, const backend **loaded, dcd_error *error);
/* From now on a GPU's back end is this file, and not the one beside the program. NULL undoes it. */
void backend_substitute(const char *path);

/* Loads and opens, for a process of our own: it sets the drivers' environment variables. "auto"
 * takes the first GPU back end that has a device, else the CPU. A GPU that is present but fails, or
 * whose back end was not built, is an error. */
dcd_code backend_open(const char *name, int ordinal, const backend **opened, device_info *device,
                      dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
