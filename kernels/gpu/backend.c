/* The entry point of a GPU back end's library.
 *
 * Ops work without `open` too, on the calling thread's current device, which is how they run inside
 * another framework. Once a device is open, they run on that one from any thread. */
#include "kernels/gpu/gpu.h"

#include <pthread.h>

static dcd_code enter_if_open(dcd_error *error) { return gpu.open ? gpu_enter(error) : DCD_OK; }

#define GPU_OPS(X)                                                                                 \
    X(OP_MLA_DECODE)                                                                               \
    X(OP_MLA_APPEND)                                                                               \
    X(OP_QUANTIZE_FP8)                                                                             \
    X(OP_NVFP4_GEMV)                                                                               \
    X(OP_GEMV)                                                                                     \
    X(OP_COPY)                                                                                     \
    X(OP_GDN_DECODE)                                                                               \
    X(OP_GDN_CONV)

#define X(op)                                                                                      \
    static dcd_code plan_##op(const device_info *device, const op_shape *shape, op_plan *plan,     \
                              dcd_error *error) {                                                  \
        TRY(enter_if_open(error));                                                                 \
        return vendor_runtime.kernels[op]->plan(device, shape, plan, error);                       \
    }                                                                                              \
    static dcd_code launch_##op(const op_plan *plan, const op_args *args,                          \
                                const op_context *context, dcd_error *error) {                     \
        TRY(enter_if_open(error));                                                                 \
        return vendor_runtime.kernels[op]->launch(plan, args, context, error);                     \
    }
GPU_OPS(X)
#undef X

#define X(op) [op] = {plan_##op, launch_##op},
static const op_kernel bound_kernels[OP_COUNT] = {GPU_OPS(X)};
#undef X

static backend table = {
    .abi = BACKEND_ABI,
    .open = gpu_open,
    .slab_create = gpu_slab_create,
    .slab_adopt = gpu_slab_adopt,
    .slab_destroy = gpu_slab_destroy,
    .ipc_open = gpu_ipc_open,
    .ipc_close = gpu_ipc_close,
    .stream_create = gpu_stream_create,
    .stream_destroy = gpu_stream_destroy,
    .stream_wait = gpu_stream_wait,
    .stream_health = gpu_stream_health,
    .scratch_alloc = gpu_scratch_alloc,
    .scratch_free = gpu_scratch_free,
    .copy = gpu_copy,
    .copy_spans = gpu_copy_spans,
    .zero = gpu_zero,
    .signal = gpu_signal,
    .capture_begin = gpu_capture_begin,
    .capture_end = gpu_capture_end,
    .graph_launch = gpu_graph_launch,
    .graph_destroy = gpu_graph_destroy,
};

static void complete_table(void) {
    table.name = vendor_runtime.name;
    for (int op = 0; op < OP_COUNT; op++)
        if (vendor_runtime.kernels[op]) table.kernels[op] = &bound_kernels[op];
}

const backend *decoded_backend(void);

const backend *decoded_backend(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, complete_table);
    return &table;
}
