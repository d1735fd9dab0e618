// rope. A thread takes one pair of one head.
#include "kernels/gpu/rope.cuh"

namespace rope {

constexpr int THREADS = 256;

static __global__ void __launch_bounds__(THREADS) turn(const __grid_constant__ rope_args args) {
    start_next_grid();
    const int token = blockIdx.x, item = blockIdx.y * THREADS + threadIdx.x;
    const int head = item / args.rotation.pairs, pair = item % args.rotation.pairs;
    wait_for_previous_grid();
    if (head < args.heads)
        turn_pair(args.rotation, turn_of(args.rotation, token, pair), args.x, args.x, token, head,
                  pair);
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = 0;
    return prepare_kernel(turn, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const rope_args &args = all->rope;
    const dim3 grid(args.tokens, divide_up(args.heads * args.rotation.pairs, THREADS));
    return launch_kernel(turn, {grid, THREADS, 0, 1, true}, context->stream, error, args);
}

} // namespace rope

PORTABLE_KERNEL(rope, rope::plan, rope::launch);
