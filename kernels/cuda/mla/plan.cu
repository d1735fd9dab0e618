// mla_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/estimate.cuh"
#include "kernels/cuda/mla/kernels.h"
#include "kernels/gpu/ops.h"

namespace mla {
namespace {

// The kernel for the shape, whatever the lengths.
AttentionKernel usual_kernel(const mla_decode_shape &shape) {
    const int rows = usual_rows(shape);
    if (shape.format == KV_MXFP4 && cuda_chip.wgmma) {
        const AttentionKernel few = mxfp4_kernel(); // two of its blocks are faster than a wide one
        return rows <= 2 * few.block_rows ? few : wide_kernel(shape, rows);
    }
    const AttentionKernel narrow = narrow_kernels(shape.format)[NARROW_16];
    if (rows <= narrow.block_rows || !cuda_chip.wgmma) return narrow;
    if (shape.format == KV_BF16 || shape.format == KV_F16) return dense_kernel(shape);
    const AttentionKernel wide = wide_kernel(shape, rows);
    return wide.kernel ? wide : narrow;
}

// Microseconds for a call, and for each piece and each 64 cache rows that a block has. They were
// fitted to the times of each kernel on some 130 shapes, on an H200.
struct Cost {
    float call, piece, rows;
};
constexpr float PARTIAL_COST = 6.9e-4; // of each query row of a piece that is not whole
constexpr float MEETING_COST = 1.3;

Cost cost_of(kv_format format, const AttentionKernel &kernel) {
    const bool plain = format == KV_BF16 || format == KV_F16;
    if (kernel.blocks_per_processor == 2) return {3.99, 2.44, 2.58};
    switch (kernel.block_rows) {
    case 8:
        return plain ? Cost{4.59, 0.43, 1.82} : Cost{3.42, 1.78, 1.36};
    case 16:
        return plain ? Cost{4.45, 1.22, 1.86} : Cost{3.84, 1.94, 1.44};
    case 24:
        return plain ? Cost{3.8, 2.49, 2.24} : Cost{4.05, 2.31, 2.09};
    case 32:
        return {7, 2.76, 1.67};
    default:
        return plain ? Cost{5.53, 3.17, 2.19} : Cost{9.8, 2.8, 2.3};
    }
}

float likely_time(const attention_args &args, const AttentionKernel &kernel, int processors) {
    const Load load = likely_load(args, kernel, processors);
    const Cost cost = cost_of(args.shape.format, kernel);
    return cost.call + cost.piece * load.pieces + cost.rows * load.cache_rows / 64 +
           PARTIAL_COST * load.partials +
           (load.busy_teams > MANY_PIECES * load.passes ? MEETING_COST : 0);
}

// A call that says how it is to be split gets its kernel and grid from its shape alone.
bool has_fixed_split(const mla_decode_shape &shape) {
    return shape.batch_invariant || shape.num_splits > 0;
}

Kernels other_kernels(const mla_decode_shape &shape) {
    return has_fixed_split(shape) ? Kernels{} : narrow_kernels(shape.format);
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const mla_decode_shape &shape = op->mla_decode;
    Choice choice = {usual_kernel(shape)};
    // q_fp8=auto never quantises: the kernels widen an e4m3 q again, so the launch would be a loss.
    choice.quantizes_q = shape.q_fp8 == Q_FP8_ALWAYS;
    return finish_plan(device, shape, choice, plan, error, other_kernels(shape));
}

// Blocks go wherever there is room, and several on one SM would end late. So the kernels take
// shared memory that they do not use. In a program, that room is worth more to the kernels around
// them.
void keep_blocks_apart(Choice &choice) {
    int &bytes = choice.attention.shared_bytes;
    // The larger blocks are kept apart by their registers.
    if (choice.attention.block_rows == 8) bytes = std::max(bytes, choice.shared_bytes / 2 + 1024);
    choice.merge_padding = std::max(choice.shared_bytes - bytes - MERGE_SHARED_BYTES, 0);
}

dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                dcd_error *error) {
    const attention_args &args = op->mla_decode;
    Choice choice = load_choice<Choice>(plan);
    // A narrow block's pieces cost too little to leave SMs idle for, and so does one of many.
    if (!has_fixed_split(args.shape) && choice.attention.block_rows > 24 &&
        likely_load(args, choice.attention, choice.processors).pieces <= 2)
        take_if_quicker(choice, args, choice.attention, true, likely_time);
    for (const AttentionKernel &other : other_kernels(args.shape))
        if (other.kernel) take_if_quicker(choice, args, other, false, likely_time);
    if (choice.attention.blocks_per_processor == 1 && !is_settled(args, context->constants))
        keep_blocks_apart(choice);
    return launch_choice(choice, op, context, error);
}

} // namespace
} // namespace mla

VENDOR_KERNEL(mla_decode, mla::plan_decode, mla::launch);
