// gqa_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/gqa/kernels.h"
#include "kernels/gpu/attention/plan.cuh"

namespace gqa {

// The token kernel serves any call, so a chip with little shared memory needs no other.
static dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                            dcd_error *error) {
    const attention_shape &shape = op->gqa_decode;
    const bool fp8 = shape.format == KV_FP8;
    const AttentionKernel tokens = token_kernel(shape.key_columns, fp8, usual_rows(shape));
    const AttentionKernel prompts = prompt_kernel(shape.key_columns, fp8);
    const bool many =
        usual_rows(shape) > tokens.block_rows && prompts.shared_bytes <= device->shared_bytes;
    return finish_plan(device, shape, {many ? prompts : tokens}, plan, error);
}

// A second block on each SM only pays once it has rows to read, and later if it takes the merge
// kernel's room, as with 16 query rows. Half as many blocks need no more workspace.
static dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                       dcd_error *error) {
    const attention_args &args = op->gqa_decode;
    Choice choice = load_choice<Choice>(plan);
    const int few_rows =
        choice.attention.block_rows == 8 ? 20480 : 51200; // of all KV heads together
    if (likely_rows(args) <= few_rows / args.shape.kv_heads)
        choice.attention.blocks_per_processor = 1;
    return launch_choice(choice, op, context, error);
}

} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, gqa::launch);
