// rms_norm. A block takes a row, and thread i its octets i, i + threads, ... The first stays in
// registers, so a row of up to 8,192 values costs one trip to memory and one barrier.
#include "kernels/gpu/rows.cuh"

namespace rms_norm {

constexpr int MOST_BLOCKS = 1 << 20;

template <bool ALIGNED> struct Row {
    const rms_norm_args &args;
    unsigned outer, inner;

    DEVICE char *in(const operand &tensor) const {
        return tensor.data + outer * tensor.stride[0] + inner * tensor.stride[1];
    }
    DEVICE Octet load(const operand &tensor, int64_t at) const {
        return load_octet<ALIGNED>(args.x.dtype, in(tensor), at, args.shape.width);
    }
    // What is to be normed. With a residual, that is the sum as it is stored.
    DEVICE Octet gather(int64_t at, float &squares) const {
        Octet octet = load(args.x, at);
        if (args.residual.dtype) {
            const Octet old = load(args.residual, at);
#pragma unroll
            for (int i = 0; i < 8; i++) octet.value[i] += old.value[i];
            octet =
                store_octet<ALIGNED>(args.x.dtype, in(args.residual), at, args.shape.width, octet);
        }
#pragma unroll
        for (float x : octet.value) squares += x * x;
        return octet;
    }
    DEVICE void finish(int64_t at, Octet octet, const Octet &weight, float factor) const {
#pragma unroll
        for (int i = 0; i < 8; i++) octet.value[i] *= factor * (args.offset + weight.value[i]);
        store_octet<ALIGNED>(args.x.dtype, in(args.out), at, args.shape.width, octet);
    }
};

template <bool ALIGNED>
static __global__ void __launch_bounds__(MOST_THREADS)
    norm_rows(const __grid_constant__ rms_norm_args args, unsigned first_row, uint32_t constants) {
    __shared__ WarpValues of_warp;
    const int width = args.shape.width;
    const int64_t first = 8 * threadIdx.x, step = 8 * blockDim.x;
    const unsigned number = first_row + blockIdx.x;
    const Row<ALIGNED> row = {args, number / args.inner, number % args.inner};
    const auto weight_at = [&](int64_t at) {
        return load_octet<ALIGNED>(args.weight.dtype, args.weight.data, at, width);
    };
    start_next_grid();
    if (!(constants >> NORM_WEIGHT & 1)) wait_for_previous_grid();
    const Octet weight = first < width ? weight_at(first) : Octet{};
    wait_for_previous_grid();

    float squares = 0;
    const Octet held = first < width ? row.gather(first, squares) : Octet{};
#pragma unroll 1
    for (int64_t at = first + step; at < width; at += step) row.gather(at, squares);
    const float factor = rsqrtf(block_sum(squares, of_warp) / width + args.eps);
    if (first < width) row.finish(first, held, weight, factor);
#pragma unroll 1
    for (int64_t at = first + step; at < width; at += step)
        row.finish(at, row.load(args.residual.dtype ? args.residual : args.x, at), weight_at(at),
                   factor);
}

static auto kernel_for(const rms_norm_shape &shape) {
    return shape.aligned ? norm_rows<true> : norm_rows<false>;
}

static dcd_code plan(const device_info *device, const op_shape *shape, op_plan *,
                     dcd_error *error) {
    return prepare_kernel(kernel_for(shape->rms_norm), device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const rms_norm_args &args = all->rms_norm;
    for (int64_t first = 0; first < args.rows; first += MOST_BLOCKS) {
        LaunchShape grid = {dim3(std::min<int64_t>(args.rows - first, MOST_BLOCKS)),
                            threads_for(divide_up<int64_t>(args.shape.width, 8))};
        grid.dependent = true;
        TRY(launch_kernel(kernel_for(args.shape), grid, context->stream, error, args,
                          unsigned(first), context->constants));
    }
    return DCD_OK;
}

} // namespace rms_norm

PORTABLE_KERNEL(rms_norm, rms_norm::plan, rms_norm::launch);
