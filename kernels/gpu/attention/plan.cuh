// What every back end plans for mla_decode and gqa_decode once it has chosen an attention kernel:
// the grid, the workspace and the kernels' parameters. Nothing here depends on a length;
// schedule.cuh deals the work out on the device in each call.
#ifndef DECODED_KERNELS_GPU_ATTENTION_PLAN_CUH
#define DECODED_KERNELS_GPU_ATTENTION_PLAN_CUH

#include "kernels/gpu/attention/kernels.h"
#include "kernels/gpu/attention/shares.cuh"
#include "kernels/gpu/quantize_fp8.cuh"
#include "kernels/gpu/untyped_fp8.h"

#include <algorithm>

namespace attention {
namespace {

// Fixed pieces need a partial for each query row and piece, so their number is limited: for one
// request, for one query unless the call asks for more, and for each team.
constexpr int MOST_FIXED_PIECES = 128, QUERY_PARTIALS = 2048, TEAM_PIECES = 8;
// A request is taken to have no more queries than this. One that has takes more passes.
constexpr int USUAL_QUERIES = 8;

struct Choice {
    AttentionKernel attention;    // a vendor's launch may put another in its place
    int merge_padding;            // shared memory that the merge kernel takes and does not use
    int processors, shared_bytes; // of the device
    bool quantizes_q;
    quantize_fp8::Choice quantizer;
    // Offsets in the workspace, which begins with the quantizer's.
    uint64_t offenders, offends, handovers, partials, q_scale, q;
};

// The query rows that usually share their cache rows.
int usual_rows(const attention_shape &shape) {
    if (shape.batch_invariant || shape.addressing == KV_TOPK) return shape.heads;
    return shape.heads * std::min<int>(divide_up(shape.tokens, shape.batch), USUAL_QUERIES);
}

// A few SMs fewer still fill the memory bus. It pays to leave them idle if requests of equal
// length then divide evenly among the teams, so that no team has two pieces to merge.
int count_teams(int most, int passes) {
    for (int teams = most; teams >= most - most / 25; teams--)
        if (teams % passes == 0 || passes % teams == 0) return teams;
    return most;
}

int limit_pieces(const attention_shape &shape, int teams) {
    const int most = std::min(MOST_FIXED_PIECES, QUERY_PARTIALS / shape.heads);
    if (shape.batch_invariant)
        return shape.num_splits > 0 ? std::min(shape.num_splits, MOST_FIXED_PIECES) : most;
    if (shape.num_splits >= teams) return 0; // balanced pieces are within that bound
    return std::min({shape.num_splits, most, divide_up(TEAM_PIECES * teams, shape.batch)});
}

// If all requests have as many queries.
int count_passes(const attention_shape &shape, const Split &split) {
    const int request_rows = divide_up(shape.tokens, shape.batch) * split.query_rows;
    return shape.batch * divide_up(request_rows, split.team_rows);
}

Split choose_split(const attention_shape &shape, const AttentionKernel &kernel, int processors) {
    const int blocks = processors * kernel.blocks_per_processor;
    Split split = {kernel.block_rows, shape.kv_heads};
    split.team_rows = kernel.block_rows;
    if (shape.kv_heads > 1) {
        split.member_heads = shape.heads;
    } else {
        split.members = std::min(divide_up(usual_rows(shape), kernel.block_rows), blocks);
        split.member_rows = kernel.block_rows;
        split.team_rows *= split.members;
    }
    split.query_rows = shape.addressing == KV_TOPK
                           ? divide_up(shape.heads, split.team_rows) * split.team_rows
                           : shape.heads;
    split.teams = count_teams(std::clamp(blocks / split.members, 1, kernel.most_teams),
                              count_passes(shape, split));
    split.unit_shift = kernel.unit_shift;
    split.piece_limit = limit_pieces(shape, split.teams);
    return split;
}

uint64_t count_partials(const attention_shape &shape, const Split &split) {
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

dcd_code plan_quantizer(const device_info *device, const attention_shape &shape, op_plan *plan,
                        Choice *choice, dcd_error *error) {
    op_shape x = {};
    x.quantize_fp8.x_dtype = shape.q_dtype;
    op_plan quantizer = {};
    TRY(portable_quantize_fp8.plan(device, &x, &quantizer, error));
    choice->quantizer = load_choice<quantize_fp8::Choice>(&quantizer);
    reserve(plan, quantizer.workspace_bytes);
    plan->zeroed_bytes = plan->workspace_bytes;
    choice->q_scale = reserve(plan, sizeof(float));
    choice->q = reserve(plan, uint64_t{MLA_KEY} * shape.tokens * shape.heads);
    return DCD_OK;
}

// Quantises q into the workspace, and makes `args` a call with that e4m3 q.
dcd_code quantize_q(const Choice &choice, const op_context &context, attention_args *args,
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
    const op_context inner = {context.stream, workspace, context.fault, 0};
    return portable_quantize_fp8.launch(&quantizer, &x, &inner, error);
}

// Completes a choice that has its attention kernel and `quantizes_q`, and stores it in the plan. A
// launch may use one of the `others` instead, and must if the choice has none.
dcd_code finish_plan(const device_info *device, const attention_shape &shape, Choice choice,
                     op_plan *plan, dcd_error *error, const Kernels &others = {}) {
    TRY(refuse_untyped_fp8(device, shape.untyped_fp8, error));
    for (const bool meets : {false, can_meet(shape.value_columns)})
        TRY(prepare_kernel(merge_kernel(shape.value_columns, meets), device, error));
    uint64_t partials = 0, handovers = 0;
    for (size_t i = 0; i <= others.size(); i++) {
        const AttentionKernel &kernel = i < others.size() ? others[i] : choice.attention;
        if (!kernel.kernel) continue;
        TRY(prepare_kernel(kernel.kernel, device, error));
        const Split split = choose_split(shape, kernel, device->processors);
        partials = std::max(partials, count_partials(shape, split));
        if (kernel.hands_over)
            handovers = std::max<uint64_t>(handovers, split.teams * split.members);
    }
    choice.processors = device->processors;
    choice.shared_bytes = device->shared_bytes;
    plan->workspace_bytes = plan->zeroed_bytes = 0;
    if (choice.quantizes_q) TRY(plan_quantizer(device, shape, plan, &choice, error));
    choice.offenders = reserve(plan, sizeof(Offenders));
    choice.offends = reserve(plan, shape.batch * sizeof OFFENDS);
    choice.handovers = reserve(plan, handovers * sizeof(Handover));
    const uint64_t groups = shape.value_columns / PARTIAL_GROUP;
    const uint64_t partial_bytes =
        2 * shape.value_columns + divide_up<uint64_t>(groups * sizeof(PartialGroup), 16) * 16;
    choice.partials = reserve(plan, partials * partial_bytes);
    store_choice(plan, choice);
    return DCD_OK;
}

Stretch share_among(int64_t span, int teams) { return {span, span / teams}; }

int64_t index_span(const attention_args &args) {
    if (args.index.dtype == DCD_NO_DTYPE || args.index_entries == 0) return 0;
    const attention_shape &shape = args.shape;
    const int rows = shape.addressing == KV_TOPK    ? shape.tokens
                     : shape.addressing == KV_TABLE ? shape.batch
                                                    : 1;
    return (rows - 1) * args.index.stride[0] + int64_t{4} * args.index_entries;
}

int64_t q_span(const attention_args &args) {
    const attention_shape &shape = args.shape;
    return (shape.tokens - 1) * args.q.stride[0] +
           (shape.kv_heads * shape.heads - 1) * args.q.stride[1] +
           shape.key_columns * static_cast<int64_t>(dcd_dtype_size(args.q.dtype));
}

bool is_settled(const attention_args &args, uint32_t constants) {
    const auto stays = [&](const operand &tensor, int number) {
        return tensor.dtype == DCD_NO_DTYPE || (constants >> number & 1);
    };
    return stays(args.qo_indptr, args.number.qo_indptr) &&
           stays(args.kv_indptr, args.number.kv_indptr) &&
           stays(args.kv_lens, args.number.kv_lens) && stays(args.index, args.number.index);
}

Params make_params(const Choice &choice, const attention_args &args, const op_context &context) {
    char *workspace = static_cast<char *>(context.workspace);
    Params p = {args, choose_split(args.shape, choice.attention, choice.processors)};
    p.by_page_size = Divisor::of(std::max(args.cache.page_size, 1));
    p.by_heads = Divisor::of(args.shape.heads);
    p.by_teams = Divisor::of(p.split.teams);
    p.by_team_rows = Divisor::of(p.split.team_rows);
    p.settled = is_settled(args, context.constants);
    p.inverse_cap = args.shape.capped ? LN_2 / args.logit_cap : 0;
    p.index_share = share_among(index_span(args), p.split.teams);
    p.q_share = share_among(q_span(args), p.split.teams);
    p.partials = workspace + choice.partials;
    p.offenders = reinterpret_cast<Offenders *>(workspace + choice.offenders);
    p.offends = reinterpret_cast<uint64_t *>(workspace + choice.offends);
    p.fault = context.fault;
    if (choice.attention.hands_over && p.split.piece_limit == 0)
        p.handovers = reinterpret_cast<Handover *>(workspace + choice.handovers);
    return p;
}

int merge_threads(const attention_shape &shape, const AttentionKernel &kernel) {
    if (kernel.block_rows <= 8 && shape.value_columns < MLA_VALUE) return FEW_MERGE_THREADS;
    if (kernel.block_rows <= 24) return MERGE_THREADS;
    const int most = most_merge_threads(shape.value_columns);
    if (kernel.blocks_per_processor > 1) return most / kernel.blocks_per_processor;
    return usual_rows(shape) > 32 ? most : std::min(most, 2 * MERGE_THREADS);
}

// The other merge kernel is quicker unless passes have well over MANY_PIECES, but it adds in
// another order.
bool merge_meets(const attention_shape &shape, const Split &split) {
    const int pieces = split.teams / count_passes(shape, split);
    return can_meet(shape.value_columns) && (shape.batch_invariant || pieces > MANY_PIECES * 5 / 4);
}

dcd_code launch_choice(const Choice &choice, const op_args *op, const op_context *context,
                       dcd_error *error) {
    attention_args args = op->mla_decode; // gqa_decode's too
    if (choice.quantizes_q) TRY(quantize_q(choice, *context, &args, error));
    const Params p = make_params(choice, args, *context);
    const AttentionKernel &attention = choice.attention;
    const dim3 grid(p.split.members, p.split.teams);
    const int columns = args.shape.value_columns;
    const size_t shared_bytes = attention.shared_bytes;
    TRY(launch_kernel(attention.kernel, {grid, dim3(attention.threads), shared_bytes, 1, true},
                      context->stream, error, p));
    const int threads = merge_threads(args.shape, attention);
    const bool meets = merge_meets(args.shape, p.split);
    const size_t merge_bytes = (meets ? threads * MEETING_BYTES : 0) + choice.merge_padding;
    return launch_kernel(merge_kernel(columns, meets), {grid, dim3(threads), merge_bytes, 1, true},
                         context->stream, error, p);
}

inline dcd_code launch_decode(const op_plan *plan, const op_args *op, const op_context *context,
                              dcd_error *error) {
    return launch_choice(load_choice<Choice>(plan), op, context, error);
}

} // namespace
} // namespace attention

#endif
