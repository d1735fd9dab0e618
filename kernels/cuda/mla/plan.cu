// mla_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/mla/kernels.h"
#include "kernels/gpu/ops.h"

namespace mla {
namespace {

AttentionKernel choose_kernel(const mla_decode_shape &shape) {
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

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const mla_decode_shape &shape = op->mla_decode;
    Choice choice = {};
    choice.attention = choose_kernel(shape);
    // q_fp8=auto never quantises: the kernels widen an e4m3 q again, so the launch would be a loss.
    choice.quantizes_q = shape.q_fp8 == Q_FP8_ALWAYS;
    // Where an SM has no attention block, up to four merge blocks would crowd on it and end late.
    choice.merge_padding =
        std::max(device->shared_bytes - choice.attention.shared_bytes - MERGE_SHARED_BYTES, 0);
    choice.early_rows = 0;
    return finish_cuda_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace mla

VENDOR_KERNEL(mla_decode, mla::plan_decode, attention::launch_decode);
