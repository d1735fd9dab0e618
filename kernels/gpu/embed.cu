// embed. A thread takes an octet of a token. What is constant is loaded before the wait.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rows.cuh"

namespace embed {

template <bool ALIGNED>
static __global__ void __launch_bounds__(OCTET_THREADS)
    look_up(const __grid_constant__ embed_args args, uint32_t constants, uint64_t *fault) {
    const int64_t at = own_octet();
    const int width = args.shape.width;
    start_next_grid();
    if (!(constants >> EMBED_IDS & 1)) wait_for_previous_grid();
    for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
        const int id = load_index(args.ids, token);
        if (!(constants >> EMBED_TABLE & 1)) wait_for_previous_grid();
        Octet octet = {};
        if (at < width && id >= 0 && id < args.rows)
            octet = load_octet<ALIGNED>(args.table.dtype,
                                        args.table.data + id * args.table.stride[0], at, width);
        wait_for_previous_grid();
        if (at == 0 && id >= args.rows) report_bad_index(fault, EMBED_IDS, token, id);
        if (at < width)
            store_octet<ALIGNED>(DCD_BF16, args.out.data + token * args.out.stride[0], at, width,
                                 octet);
    }
}

static auto kernel_for(const embed_shape &shape) {
    return shape.aligned ? look_up<true> : look_up<false>;
}

static dcd_code plan(const device_info *device, const op_shape *shape, op_plan *,
                     dcd_error *error) {
    return prepare_kernel(kernel_for(shape->embed), device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const embed_args &args = all->embed;
    return launch_kernel(kernel_for(args.shape), octet_grid(args.tokens, args.shape.width),
                         context->stream, error, args, context->constants, context->fault);
}

} // namespace embed

PORTABLE_KERNEL(embed, embed::plan, embed::launch);
