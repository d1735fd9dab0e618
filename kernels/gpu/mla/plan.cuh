// What every back end plans for mla_decode once it has chosen an attention kernel: the grid, the
// workspace and the kernels' parameters. Nothing here depends on a length; schedule.cuh deals the
// work out on the device in each call.
#ifndef DECODED_KERNELS_GPU_MLA_PLAN_CUH
#define DECODED_KERNELS_GPU_MLA_PLAN_CUH

#include "kernels/gpu/mla/kernels.h"
#include "kernels/gpu/quantize_fp8.cuh"

#include <algorithm>

namespace mla {
namespace {

// Fixed pieces need a partial for each query row and piece, so their number stays small.
constexpr int INVARIANT_PIECES = 8, MOST_FIXED_PIECES = 32;

struct Choice {
    AttentionKernel attention;
    Split split;
    size_t merge_padding; // shared memory that the merge kernel takes and does not use
    bool quantizes_q;
    quantize_fp8::Choice quantizer;
    // Offsets in the workspace, which begins with the Offenders.
    uint64_t offends, partials, quantizer_workspace, q_scale, q;
};

// The query rows that usually share their cache rows.
int usual_rows(const mla_decode_shape &shape) {
    if (shape.batch_invariant || shape.addressing == KV_TOPK) return shape.heads;
    return shape.heads * std::min<int>(divide_up(shape.tokens, shape.batch), MAX_REQUEST_TOKENS);
}

// A few SMs fewer still fill the memory bus. It pays to leave them idle if requests of equal
// length then divide evenly among the teams, so that no team has two pieces to merge.
int count_teams(int most, int batch) {
    for (int teams = most; teams >= most - most / 25; teams--)
        if (teams % batch == 0 || batch % teams == 0) return teams;
    return most;
}

int limit_pieces(const mla_decode_shape &shape, int teams) {
    const int asked = std::min(shape.num_splits, MOST_FIXED_PIECES);
    if (shape.batch_invariant) return asked > 0 ? asked : INVARIANT_PIECES;
    if (shape.num_splits >= teams) return 0; // balanced pieces are within that bound
    return std::min(asked, divide_up(INVARIANT_PIECES * teams, shape.batch));
}

Split choose_split(const mla_decode_shape &shape, const AttentionKernel &kernel, int processors) {
    Split split = {kernel.block_rows};
    split.members = std::min(divide_up(usual_rows(shape), kernel.block_rows), processors);
    split.teams = count_teams(std::clamp(processors / split.members, 1, MAX_PIECES), shape.batch);
    split.unit_shift = kernel.unit_shift;
    split.piece_limit = limit_pieces(shape, split.teams);
    const int team_rows = split.members * split.block_rows;
    for (int queries = 0; queries <= MAX_REQUEST_TOKENS; queries++)
        split.passes[queries] = shape.addressing == KV_TOPK
                                    ? queries * divide_up(shape.heads, team_rows)
                                    : divide_up(queries * shape.heads, team_rows);
    return split;
}

uint64_t count_partials(const mla_decode_shape &shape, const Split &split) {
    if (split.piece_limit == 0) return uint64_t{2} * split.teams * split.members * split.block_rows;
    if (split.piece_limit == 1) return 0;
    return static_cast<uint64_t>(split.piece_limit) * shape.tokens * shape.heads;
}

// Gives the offset of `bytes` more of the workspace.
uint64_t reserve(op_plan *plan, uint64_t bytes) {
    const uint64_t offset = plan->workspace_bytes;
    plan->workspace_bytes += (bytes + 255) / 256 * 256;
    return offset;
}

dcd_code plan_quantizer(const device_info *device, const mla_decode_shape &shape, op_plan *plan,
                        Choice *choice, dcd_error *error) {
    op_shape x = {};
    x.quantize_fp8.x_dtype = shape.q_dtype;
    op_plan quantizer = {};
    TRY(portable_quantize_fp8.plan(device, &x, &quantizer, error));
    choice->quantizer = load_choice<quantize_fp8::Choice>(&quantizer);
    choice->quantizer_workspace = reserve(plan, quantizer.workspace_bytes);
    plan->zeroed_bytes = plan->workspace_bytes;
    choice->q_scale = reserve(plan, sizeof(float));
    choice->q = reserve(plan, uint64_t{MLA_KEY} * shape.tokens * shape.heads);
    return DCD_OK;
}

// Quantises q into the workspace, and makes `args` a call with that e4m3 q.
dcd_code quantize_q(const Choice &choice, const op_context &context, mla_decode_args *args,
                    dcd_error *error) {
    char *workspace = static_cast<char *>(context.workspace);
    const int64_t tokens = args->shape.tokens, heads = args->shape.heads;
    const operand q = {workspace + choice.q, {heads * MLA_KEY, MLA_KEY}, DCD_E4M3};
    const operand scale = {workspace + choice.q_scale, {}, DCD_F32};
    const run_layout rows = {2,
                             {tokens, heads},
                             {args->q.stride[0], args->q.stride[1]},
                             {q.stride[0], q.stride[1]},
                             tokens * heads,
                             MLA_KEY};
    op_args x = {};
    x.quantize_fp8 = {
        {args->q.dtype}, args->q.data, q.data, reinterpret_cast<float *>(scale.data), rows};
    args->q = q;
    args->q_scale = scale;
    args->shape.q_dtype = DCD_E4M3;

    op_plan quantizer = {};
    store_choice(&quantizer, choice.quantizer);
    const op_context inner = {context.stream, workspace + choice.quantizer_workspace, context.fault,
                              0};
    return portable_quantize_fp8.launch(&quantizer, &x, &inner, error);
}

// Completes a choice that has `attention` and `quantizes_q`, and stores it in the plan.
dcd_code finish_plan(const device_info *device, const mla_decode_shape &shape, Choice choice,
                     op_plan *plan, dcd_error *error) {
    choice.split = choose_split(shape, choice.attention, device->processors);
    plan->workspace_bytes = 0;
    reserve(plan, sizeof(Offenders));
    choice.offends = reserve(plan, shape.batch);
    plan->zeroed_bytes = plan->workspace_bytes;
    if (choice.quantizes_q) TRY(plan_quantizer(device, shape, plan, &choice, error));
    choice.partials = reserve(plan, count_partials(shape, choice.split) * sizeof(Partial));
    store_choice(plan, choice);
    return DCD_OK;
}

Stretch share_among(int64_t span, int teams) { return {span, span / teams}; }

int64_t index_span(const mla_decode_args &args) {
    if (args.index.dtype == DCD_NO_DTYPE || args.index_entries == 0) return 0;
    const mla_decode_shape &shape = args.shape;
    const int rows = shape.addressing == KV_TOPK    ? shape.tokens
                     : shape.addressing == KV_TABLE ? shape.batch
                                                    : 1;
    return (rows - 1) * args.index.stride[0] + int64_t{4} * args.index_entries;
}

int64_t q_span(const mla_decode_args &args) {
    return (args.shape.tokens - 1) * args.q.stride[0] + (args.shape.heads - 1) * args.q.stride[1] +
           MLA_KEY * static_cast<int64_t>(dcd_dtype_size(args.q.dtype));
}

Params make_params(const Choice &choice, const mla_decode_args &args, const op_context &context) {
    char *workspace = static_cast<char *>(context.workspace);
    Params p = {args, choice.split};
    p.by_page_size = Divisor::of(std::max(args.cache.page_size, 1));
    p.by_heads = Divisor::of(args.shape.heads);
    p.by_teams = Divisor::of(p.split.teams);
    p.inverse_cap = args.shape.capped ? LN_2 / args.logit_cap : 0;
    p.index_share = share_among(index_span(args), p.split.teams);
    p.q_share = share_among(q_span(args), p.split.teams);
    p.partials = reinterpret_cast<Partial *>(workspace + choice.partials);
    p.offenders = reinterpret_cast<Offenders *>(workspace);
    p.offends = reinterpret_cast<uint8_t *>(workspace + choice.offends);
    p.fault = context.fault;
    return p;
}

dcd_code launch_decode(const op_plan *plan, const op_args *op, const op_context *context,
                       dcd_error *error) {
    const auto choice = load_choice<Choice>(plan);
    mla_decode_args args = op->mla_decode;
    if (choice.quantizes_q) TRY(quantize_q(choice, *context, &args, error));
    const Params p = make_params(choice, args, *context);
    const AttentionKernel &attention = choice.attention;
    const dim3 grid(p.split.members, p.split.teams);
    const size_t shared_bytes = attention.shared_bytes;
    TRY(launch_kernel(attention.kernel, {grid, dim3(attention.threads), shared_bytes, 1, true},
                      context->stream, error, p));
    return launch_kernel(merge_kernel(), {grid, MERGE_THREADS, choice.merge_padding, 1, true},
                         context->stream, error, p);
}

} // namespace
} // namespace mla

#endif
