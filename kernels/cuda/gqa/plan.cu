// gqa_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/cuda/attention/estimate.cuh"
#include "kernels/cuda/gqa/kernels.h"

namespace gqa {
namespace {

// Between these many query rows of a request, the quickest kernel depends on the lengths.
constexpr int TOKEN_ROWS = 16, PROMPT_ROWS = 256;

int request_rows(const attention_shape &shape) {
    return shape.heads * divide_up(shape.tokens, shape.batch);
}

// Fewest query rows first. Each serves any call, so a chip may lack the room for some.
Kernels kernels_for(const attention_shape &shape, int shared_bytes) {
    const int columns = shape.key_columns, rows = request_rows(shape);
    const bool fp8 = shape.format == KV_FP8;
    if (rows <= TOKEN_ROWS) return {token_kernel(columns, fp8, rows)};
    Kernels kernels = {token_kernel(columns, fp8, 8), token_kernel(columns, fp8, 16),
                       draft_kernel(columns, fp8, 32), draft_kernel(columns, fp8, 64),
                       prompt_kernel(columns, fp8)};
    AttentionKernel largest = {};
    for (AttentionKernel &kernel : kernels) {
        if (kernel.shared_bytes > shared_bytes) kernel = {};
        if (kernel.kernel) largest = kernel;
    }
    return rows > PROMPT_ROWS ? Kernels{largest} : kernels;
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const attention_shape &shape = op->gqa_decode;
    return finish_plan(device, shape, {}, plan, error, kernels_for(shape, device->shared_bytes));
}

// In microseconds: for a call, for a piece, and for 128 cache rows. These and the factors below
// were fitted to some 600 times of 96 shapes, on an H100.
struct Cost {
    float call, piece, rows;
};

Cost cost_of(const AttentionKernel &kernel, int rows) {
    switch (kernel.block_rows) {
    case 8:
        return {0.7, 2.02, 0.79};
    case 16:
        return {1.78, 1.63, 1.15};
    case 32:
        return {3.35, 2.41, 1.15};
    case 64:
        return {4.77, 2.27, 2.04};
    default:
        return {3.87, 2.98, rows > 64 ? 2.95f : 2.06f}; // half of its warps may rest
    }
}

float likely_time(const attention_args &args, const AttentionKernel &kernel, int processors) {
    constexpr float SHARED_SM = 1.25, FP8 = 0.88, BYTES_A_MICROSECOND = 3.49e6,
                    PARTIAL_VALUE = 2.18e-6;
    const attention_shape &shape = args.shape;
    const Load load = likely_load(args, kernel, processors);
    const Cost cost = cost_of(kernel, request_rows(shape));
    const bool fp8 = shape.format == KV_FP8;
    const float size = shape.key_columns / 128.0f, values = shape.key_columns * shape.kv_heads;
    const float slowness = load.busy_teams * load.split.members > processors ? SHARED_SM : 1;
    const float arithmetic = cost.rows * load.cache_rows / 128 * (size + 0.54f) * (fp8 ? FP8 : 1);
    // Blocks that read the same rows at the same time find only some of them in the L2.
    const int sharers = load.split.team_rows / kernel.block_rows;
    const float reads = (1 + 0.6f * (sharers - 1)) * load.passes / shape.batch;
    const float bytes = values * (fp8 ? 2 : 4) * likely_rows(args) * reads;
    return cost.call + cost.piece * load.pieces * (size + 0.86f) * slowness +
           std::max(arithmetic * slowness, bytes / BYTES_A_MICROSECOND) +
           PARTIAL_VALUE * values * load.partials;
}

// A second block on each SM only pays once it has rows to read, and later if it takes the merge
// kernel's room, as with more than 8 query rows. Half as many blocks need no more workspace.
AttentionKernel with_enough_blocks(AttentionKernel kernel, const attention_args &args) {
    const int few_rows = kernel.block_rows == 8 ? 20480 : 51200; // of all KV heads together
    if (likely_rows(args) <= few_rows / args.shape.kv_heads) kernel.blocks_per_processor = 1;
    return kernel;
}

dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                dcd_error *error) {
    const attention_args &args = op->gqa_decode;
    Choice choice = load_choice<Choice>(plan);
    const int rows = request_rows(args.shape);
    const bool open = rows > TOKEN_ROWS && rows <= PROMPT_ROWS;
    for (const AttentionKernel &kernel : kernels_for(args.shape, choice.shared_bytes)) {
        // On a long request, passes of eight rows would be several times slower.
        if (!kernel.kernel || (open && kernel.block_rows == 8 && hides_lengths(args))) continue;
        take_if_quicker(choice, args, with_enough_blocks(kernel, args), open, likely_time);
    }
    // Blocks go wherever there is room, and a third on one SM would end late.
    int &bytes = choice.attention.shared_bytes;
    bytes = std::max(bytes, choice.shared_bytes / 3 + 1024);
    return launch_choice(choice, op, context, error);
}

} // namespace
} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, gqa::launch);
