/* The entry point of a GPU back end's library.
 *
 * Ops work without `open` too, on the calling thread's current device, which is how they run inside
 * another framework. Once a device is open, they run on that one from any thread. */
#include "kernels/gpu/gpu.h"
#include "kernels/gpu/ops.h"

#include <pthread.h>

static dcd_code enter_if_open(dcd_error *error) { return gpu.open ? gpu_enter(error) : DCD_OK; }

static dcd_code choose(op_id op, const op_kernel *own, const op_kernel *portable,
                       const op_kernel **kernel, dcd_error *error) {
    *kernel = own ? own : portable;
    if (*kernel) return enter_if_open(error);
    return fail(error, DCD_UNSUPPORTED, "the %s back end has no kernel for %s", vendor_runtime.name,
                op_table[op].name);
}

#define OP(constant, name, family, help)                                                           \
    static dcd_code plan_##name(const device_info *device, const op_shape *shape, op_plan *plan,   \
                                dcd_error *error) {                                                \
        const op_kernel *kernel;                                                                   \
        TRY(choose(OP_##constant, &vendor_##family, &portable_##family, &kernel, error));          \
        return kernel->plan(device, shape, plan, error);                                           \
    }                                                                                              \
    static dcd_code launch_##name(const op_plan *plan, const op_args *args,                        \
                                  const op_context *context, dcd_error *error) {                   \
        const op_kernel *kernel;                                                                   \
        TRY(choose(OP_##constant, &vendor_##family, &portable_##family, &kernel, error));          \
        return kernel->launch(plan, args, context, error);                                         \
    }                                                                                              \
    static const op_kernel name##_kernel = {plan_##name, launch_##name};
#include "proto/ops/list.def"
#undef OP

static dcd_code join(const planned_call *calls, int count, int *joined, dcd_error *error) {
    TRY(enter_if_open(error));
    return vendor_join(calls, count, joined, error);
}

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
    .zero_counters = gpu_zero_counters,
    .signal = gpu_signal,
    .stamp = gpu_stamp,
    .capture_begin = gpu_capture_begin,
    .capture_end = gpu_capture_end,
    .graph_launch = gpu_graph_launch,
    .graph_destroy = gpu_graph_destroy,
    .kernels =
        {
#define OP(constant, name, family, help) [OP_##constant] = &name##_kernel,
#include "proto/ops/list.def"
#undef OP
        },
};

static void complete_table(void) {
    table.name = vendor_runtime.name;
    if (vendor_join) table.join = join;
}

const backend *decoded_backend(void);

const backend *decoded_backend(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, complete_table);
    return &table;
}
