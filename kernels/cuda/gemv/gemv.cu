// gemv, fp8_gemv and nvfp4_gemv. A few tokens take one kernel. More are mostly packed first, a part
// of the call at a time so that the workspace stays small.
#include "kernels/cuda/gemv/products.cuh"
#include "kernels/gpu/ops.h"

#include <algorithm>

namespace gemv {
namespace {

constexpr int PART_TOKENS = 4096, PART_ROWS = 32768;

Product product_of(const gemv_shape &s) {
    return {s.w_dtype, s.x_dtype, s.scale_rows, s.m, s.k, s.n, s.l, s.swiglu, s.normed};
}

Feed weights_of(const gemv_args &args, const SlotShape &slot) {
    return describe_weights(product_of(args.shape), slot, args.shape.experts, args.w, args.w_scale,
                            args.shape.blocked);
}

Outputs outputs_of(const gemv_args &args) {
    const gemv_shape &s = args.shape;
    return {args.alpha, args.bias, args.residual, args.out, s.swiglu ? s.m / 2 : s.m, s.swiglu};
}

Picks ids_of(const gemv_args &args, uint64_t *fault) {
    const gemv_shape &s = args.shape;
    return {args.expert_ids, {}, s.l, s.l, s.experts, GEMV_EXPERT_IDS, fault};
}

bool has_constant_weights(const gemv_args &args, const op_context *context) {
    const uint32_t needed = 1U << GEMV_W | (args.w_scale.data ? 1U << GEMV_W_SCALE : 0) |
                            (args.alpha.data ? 1U << GEMV_ALPHA : 0) |
                            (args.bias.data ? 1U << GEMV_BIAS : 0);
    return !args.shape.routed && (context->constants & needed) == needed;
}

bool may_start_early(const gemv_args &args, const op_context *context) {
    return !context->lone && has_constant_weights(args, context);
}

// ---- A single token ----

// False if the kernel cannot take it. The plain forms keep the bits that they have among more
// tokens, so they are not rescaled.
bool describe_single(const gemv_args &args, const op_context *context, single::Job &job) {
    const gemv_shape &shape = args.shape;
    const Product product = product_of(shape);
    const bool early = may_start_early(args, context) &&
                       (!shape.normed || context->constants >> GEMV_NORM_WEIGHT & 1);
    job = single::describe(product, args.w, args.w_scale,
                           early ? single::Start::EARLY : single::Start::LATE);
    job.x = args.x;
    job.x_scale = args.x_scale;
    job.norm_weight = args.norm_weight.data;
    job.norm = describe_norm(product, args.norm_weight, args.norm_eps, args.norm_offset);
    job.y = outputs_of(args);
    job.picks = ids_of(args, context->fault);

    return !shape.blocked && (gemv_is_fused(&shape) || !single::rescales(product.format()));
}

// ---- Few tokens ----

few::Routing routing_of(const gemv_shape &shape) {
    return shape.routed ? few::Routing::IDS : few::Routing::NONE;
}

// Of a call beside others: see few::Cuts.
struct Role {
    bool follows = false, independent = false;
    bool makes_room = false; // for other streams' kernels
};

dcd_code launch_few(const few::Cuts &cuts, const gemv_args &args, const op_context *context,
                    dcd_error *error, Role role = {}) {
    const Product product = product_of(args.shape);
    const bool early = may_start_early(args, context);
    const few::Cut &cut =
        role.makes_room || (early && !cuts.widens_long) ? cuts.beside : cuts.alone;
    const few::Job job = {
        weights_of(args, few::weight_slot(product, cut)),
        describe_tokens(product, few::token_slot(product, cut, routing_of(args.shape)), args.x,
                        product.normed ? args.norm_weight : args.x_scale, args.shape.blocked),
        cut,
        describe_norm(product, args.norm_weight, args.norm_eps, args.norm_offset),
        outputs_of(args),
        ids_of(args, context->fault),
        routing_of(args.shape),
        product.l,
        product.n,
        args.x.stride[0] == 0 && args.x_scale.stride[0] == 0,
        early,
        role.independent && !role.follows,
        role.independent && role.follows};
    return few::launch(product, job, role.follows ? 0 : cuts.leading_bytes, context->stream, error);
}

// A small matrix is quicker to read again for every slice of the tokens than to share out along K.
bool is_few(const device_info *device, const gemv_shape &s) {
    if (s.n <= few::MOST_TOKENS) return true;
    const Product p = product_of(s);
    const int64_t passes = int64_t{s.l} * divide_up(s.n, few::MOST_TOKENS);
    const bool one_slice = s.n <= few::widest_slice(p);
    const int slots = s.w_dtype == DCD_E2M1          ? (cuda_chip.wgmma ? 6 : 10)
                      : s.w_dtype == DCD_E4M3        ? (cuda_chip.wgmma ? 9 : 18)
                      : cuda_chip.wgmma && !s.normed ? (one_slice ? 12 : 6) // x needs no packing
                                                     : (one_slice ? 80 : 34);
    return !s.routed && p.k % 64 == 0 && passes <= device->processors &&
           passes * p.tiles() * p.chunks() <= slots * MATH_WARPS * device->processors;
}

// ---- Many tokens ----

struct Packing {
    Tokens x;
    Packed to;
    int l_rows;
    Picks ids;
    int first_id, id_count, *checked_ids;
    int *arrivals, arrival_count;
};

// A block takes token x of matrix y. The first also prepares what else the product needs.
__global__ void __launch_bounds__(PACK_THREADS) pack(const __grid_constant__ Packing p) {
    start_next_grid();
    wait_for_previous_grid();
    const int row = blockIdx.y * p.l_rows + blockIdx.x;
    pack_token(p.x, blockIdx.y, blockIdx.x, p.to, [&](auto use) { use(row); });
    if (blockIdx.x || blockIdx.y) return;
    for (int i = threadIdx.x; i < p.arrival_count; i += blockDim.x) p.arrivals[i] = 0;
    for (int i = threadIdx.x; i < p.id_count; i += blockDim.x)
        p.checked_ids[i] = p.ids.checked_expert(p.first_id + i);
}

Product largest_part(const gemv_shape &shape) {
    Product part = product_of(shape);
    part.n = std::min(part.n, PART_TOKENS);
    part.l = std::min(part.l, PART_ROWS / round_up(part.n, ROW_GROUP));
    return part;
}

// Returns the place of the checked ids.
int *lay_out(Workspace &workspace, const Product &part, many::Job &job) {
    job.x = many::take_packed(workspace, part, part.l * round_up(part.n, ROW_GROUP));
    many::take_partials(workspace, job);
    return workspace.take<int>(part.l);
}

dcd_code launch_part(const many::Cut &cut, const gemv_args &args, int first_l, int first_token,
                     const op_context *context, dcd_error *error) {
    const Product part = largest_part(args.shape);
    const auto in_part = [&](const operand &tensor) {
        return from(from(tensor, 0, first_l), 1, first_token);
    };
    many::Job job = {weights_of(args, many::weight_slot(part))};
    job.cut = cut;
    Workspace workspace = {static_cast<char *>(context->workspace)};
    int *checked_ids = lay_out(workspace, part, job);
    job.y = outputs_of(args);
    job.y.residual = in_part(args.residual);
    job.y.out = in_part(args.out);
    job.matrices = args.shape.routed ? checked_ids : nullptr;
    job.first_matrix = first_l;
    job.l = std::min(part.l, args.shape.l - first_l);
    job.n = std::min(part.n, args.shape.n - first_token);
    job.l_rows = args.x.stride[0] ? round_up(job.n, ROW_GROUP) : 0;
    job.early = may_start_early(args, context);
    if (many::map_tokens(part, in_part(args.x), job))
        return many::launch(part, job, context->stream, error);

    const Packing packing = {
        describe_unpacked(part, in_part(args.x), args.norm_weight, args.norm_eps, args.norm_offset),
        job.x,
        job.l_rows,
        ids_of(args, context->fault),
        first_l,
        args.shape.routed ? job.l : 0,
        checked_ids,
        job.arrivals,
        cut.counters()};
    LaunchShape shape = {dim3(job.n, job.l_rows ? job.l : 1),
                         dim3(std::min(round_up(job.x.places, WARP_SIZE), PACK_THREADS))};
    shape.dependent = true;
    TRY(launch_kernel(pack, shape, context->stream, error, packing));
    return many::launch(part, job, context->stream, error);
}

// ---- The op ----

struct Choice {
    single::Card card;
    few::Cuts few;
    many::Cut many;
};

dcd_code plan(const device_info *device, const op_shape *op, op_plan *plan, dcd_error *error) {
    const gemv_shape &shape = op->gemv;
    Choice choice = {};
    Workspace workspace;
    TRY(single::plan(device, product_of(shape), &choice.card, error));
    if (is_few(device, shape)) {
        TRY(few::plan(device, product_of(shape), routing_of(shape),
                      gemv_is_fused(&shape) || shape.n > few::MOST_TOKENS, &choice.few, error));
        if (!gemv_is_fused(&shape)) choice.card.parts = choice.few.alone.parts();
    } else {
        many::Job job = {};
        TRY(prepare_kernel(pack, device, error));
        TRY(many::plan(device, largest_part(shape), &job.cut, error));
        lay_out(workspace, largest_part(shape), job);
        choice.many = job.cut;
    }
    plan->workspace_bytes = workspace.bytes;
    store_choice(plan, choice);
    return DCD_OK;
}

dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                dcd_error *error) {
    const gemv_args &args = op->gemv;
    const Choice choice = load_choice<Choice>(plan);
    // Several streams' calls on one shared matrix overlap, if each keeps to half of an SM. Only the
    // plain forms have the same bits in both kernels.
    if (context->lone && has_constant_weights(args, context) && args.shape.n == 1 &&
        choice.few.widens_long && !gemv_is_fused(&args.shape))
        return launch_few(choice.few, args, context, error, {false, false, true});
    single::Grid grid = {};
    grid.leads = context->constants && !context->lone;
    if (describe_single(args, context, grid.launch.job) && single::cut(choice.card, grid))
        return single::launch(choice.card, grid, context->stream, error);
    if (!choice.many.blocks) return launch_few(choice.few, args, context, error);
    const Product part = largest_part(args.shape);
    for (int l = 0; l < args.shape.l; l += part.l)
        for (int token = 0; token < args.shape.n; token += part.n)
            TRY(launch_part(choice.many, args, l, token, context, error));
    return DCD_OK;
}

// ---- Two calls in a row ----

// Each call's grid, if the kernel for a single token takes it.
bool cut_single(const planned_call &call, single::Grid &grid) {
    return describe_single(call.checked.args.gemv, &call.context, grid.launch.job) &&
           single::cut(load_choice<Choice>(&call.plan).card, grid);
}

// Independent ones share a launch, and its SMs.
dcd_code join_singles(const planned_call *calls, single::Grid (&grids)[2], int *joined,
                      dcd_error *error) {
    const single::Card card = load_choice<Choice>(&calls->plan).card;
    single::Grid both = grids[0];
    both.launch.beside = grids[1].launch.job;
    both.leads = grids[0].leads = true;
    if (calls[1].independent && single::cut(card, both)) {
        *joined = 2;
        return single::launch(card, both, calls->context.stream, error);
    }
    if (grids[0].is_light()) return DCD_OK;
    *joined = 2;
    TRY(single::launch(card, grids[0], calls->context.stream, error));
    return single::launch(card, grids[1], calls->context.stream, error);
}

bool fits_a_pair(const planned_call &call) {
    const gemv_args &args = call.checked.args.gemv;
    const few::Cuts cuts = load_choice<Choice>(&call.plan).few;
    return args.shape.n <= OCTET && cuts.leading_bytes && !cuts.beside.paired &&
           may_start_early(args, &call.context);
}

} // namespace

// The second of two GEMVs starts beside the first. A small one that is independent, such as another
// projection of the same input, also works beside it.
dcd_code join_products(const planned_call *calls, int *joined, dcd_error *error) {
    single::Grid grids[2] = {};
    const bool first_single = cut_single(calls[0], grids[0]),
               second_single = cut_single(calls[1], grids[1]);
    if (first_single && second_single) return join_singles(calls, grids, joined, error);
    if (first_single || second_single || !fits_a_pair(calls[0]) || !fits_a_pair(calls[1]))
        return DCD_OK;
    const bool independent =
        calls[1].independent && calls[1].checked.bytes < calls[0].checked.bytes / 8;
    for (int i = 0; i < 2; i++)
        TRY(launch_few(load_choice<Choice>(&calls[i].plan).few, calls[i].checked.args.gemv,
                       &calls[i].context, error, {i == 1, independent}));
    *joined = 2;
    return DCD_OK;
}

} // namespace gemv

VENDOR_KERNEL(gemv, gemv::plan, gemv::launch);
