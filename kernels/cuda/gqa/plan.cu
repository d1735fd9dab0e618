// gqa_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/gqa/kernels.h"

namespace gqa {

// The token kernel serves any call, so a chip with little shared memory needs no other.
static dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                            dcd_error *error) {
    constexpr int LARGE_BATCH = 32; // requests times KV heads
    const attention_shape &shape = op->gqa_decode;
    const bool fp8 = shape.format == KV_FP8;
    const AttentionKernel tokens =
        token_kernel(shape.key_columns, fp8, shape.batch * shape.kv_heads >= LARGE_BATCH);
    const AttentionKernel prompts = prompt_kernel(shape.key_columns, fp8);
    const bool many =
        usual_rows(shape) > tokens.block_rows && prompts.shared_bytes <= device->shared_bytes;
    return finish_cuda_plan(device, shape, {{many ? prompts : tokens}}, plan, error);
}

} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, attention::launch_decode);
