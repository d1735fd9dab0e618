// route. A block takes a token.
#include "kernels/gpu/route.cuh"

namespace route {

static __global__ void __launch_bounds__(MOST_THREADS)
    choose(const __grid_constant__ route_args args, uint32_t constants) {
    __shared__ Shared shared;
    Chooser chooser(args, shared);
    start_next_grid();
    if (!(constants >> ROUTE_BIAS & 1) && args.bias.dtype) wait_for_previous_grid();
    chooser.load_bias();
    wait_for_previous_grid();
    chooser.load(blockIdx.x);
    chooser.choose();
    if (threadIdx.x < WARP_SIZE) chooser.store(blockIdx.x);
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *, dcd_error *error) {
    return prepare_kernel(choose, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const route_args &args = all->route;
    LaunchShape grid = {dim3(args.tokens), threads_for(args.shape.experts)};
    grid.dependent = true;
    return launch_kernel(choose, grid, context->stream, error, args, context->constants);
}

} // namespace route

PORTABLE_KERNEL(route, route::plan, route::launch);
