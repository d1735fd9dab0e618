// mla_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/mla/kernels.h"
#include "kernels/gpu/ops.h"

namespace mla {
namespace {

AttentionKernel choose_kernel(const mla_decode_shape &shape) {
    if (!cuda_chip.wgmma) return narrow_kernel(shape);
    const int rows = usual_rows(shape);
    if (shape.format == KV_MXFP4) { // two of its blocks are still faster than one wide one
        const AttentionKernel few = mxfp4_kernel();
        return rows <= 2 * few.block_rows ? few : wide_kernel(shape, rows);
    }
    const AttentionKernel narrow = narrow_kernel(shape);
    if (rows <= narrow.block_rows) return narrow;
    if (shape.format == KV_BF16 || shape.format == KV_F16) return dense_kernel(shape);
    const AttentionKernel wide = wide_kernel(shape, rows);
    return wide.kernel ? wide : narrow;
}

// Where an SM has no attention block, up to four merge blocks would crowd on it and end late.
Way way_with(const AttentionKernel &kernel, const device_info *device) {
    return {
        kernel, {}, std::max(device->shared_bytes - kernel.shared_bytes - MERGE_SHARED_BYTES, 0)};
}

// The wide and dense kernels take 2 to 7 us longer to start and end than narrow blocks for the same
// query rows. They make up for it once each of those blocks has this many cache rows.
int break_even_rows(const mla_decode_shape &shape) {
    if (shape.format == KV_BF16 || shape.format == KV_F16) return 280;
    return usual_rows(shape) <= 32 ? 450 : 900;
}

// A call that says how it is to be split gets its kernel from its shape alone.
void add_quick_way(const device_info *device, const mla_decode_shape &shape, Choice *choice) {
    if (shape.format == KV_MXFP4 || shape.batch_invariant || shape.num_splits > 0) return;
    const AttentionKernel narrow = narrow_kernel(shape);
    if (narrow.kernel == choice->usual.attention.kernel) return;
    const int queries = shape.addressing == KV_TOPK ? 1 : divide_up(shape.tokens, shape.batch);
    choice->quick = way_with(narrow, device);
    choice->few_rows = break_even_rows(shape) * device->processors /
                       divide_up(queries * shape.heads, narrow.block_rows);
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const mla_decode_shape &shape = op->mla_decode;
    Choice choice = {way_with(choose_kernel(shape), device)};
    add_quick_way(device, shape, &choice);
    // q_fp8=auto never quantises: the kernels widen an e4m3 q again, so the launch would be a loss.
    choice.quantizes_q = shape.q_fp8 == Q_FP8_ALWAYS;
    return finish_cuda_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace mla

VENDOR_KERNEL(mla_decode, mla::plan_decode, attention::launch_decode);
