// swiglu. A thread takes an octet of a token.
#include "kernels/gpu/rows.cuh"

namespace swiglu {

template <bool ALIGNED>
static __global__ void __launch_bounds__(OCTET_THREADS)
    gate_rows(const __grid_constant__ swiglu_args args) {
    const int64_t at = own_octet();
    const int width = args.shape.width;
    const dcd_dtype dtype = args.out.dtype;
    start_next_grid();
    wait_for_previous_grid();
    for (int64_t token = blockIdx.y; at < width && token < args.tokens; token += gridDim.y) {
        const auto row = [&](const operand &tensor) {
            return tensor.data + token * tensor.stride[0];
        };
        const Octet gate = load_octet<ALIGNED>(dtype, row(args.gate), at, width);
        Octet up = load_octet<ALIGNED>(dtype, row(args.up), at, width);
#pragma unroll
        for (int i = 0; i < 8; i++) up.value[i] *= gate.value[i] * logistic(gate.value[i]);
        store_octet<ALIGNED>(dtype, row(args.out), at, width, up);
    }
}

static auto kernel_for(const swiglu_shape &shape) {
    return shape.aligned ? gate_rows<true> : gate_rows<false>;
}

static dcd_code plan(const device_info *device, const op_shape *shape, op_plan *,
                     dcd_error *error) {
    return prepare_kernel(kernel_for(shape->swiglu), device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const swiglu_args &args = all->swiglu;
    return launch_kernel(kernel_for(args.shape), octet_grid(args.tokens, args.shape.width),
                         context->stream, error, args);
}

} // namespace swiglu

PORTABLE_KERNEL(swiglu, swiglu::plan, swiglu::launch);
