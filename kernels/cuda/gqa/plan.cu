// gqa_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/gqa/kernels.h"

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
    Choice choice = {{many ? prompts : tokens}};
    if (!many) { // a second block on each SM only pays once it has rows to read
        constexpr int FEW_ROWS = 16384; // of all KV heads together
        choice.quick = choice.usual;
        choice.quick.attention.blocks_per_processor = 1;
        choice.few_rows = FEW_ROWS / shape.kv_heads;
    }
    return finish_cuda_plan(device, shape, choice, plan, error);
}

} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, attention::launch_decode);
