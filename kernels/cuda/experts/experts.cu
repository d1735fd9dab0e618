// experts on the host. A few tokens take two kernels: a GEMV over the distinct experts, and
// down.cuh. More are sorted by expert, and go through two grouped products.
#include "kernels/cuda/experts/down.cuh"
#include "kernels/cuda/experts/sort.cuh"
#include "kernels/cuda/gemv/products.cuh"
#include "kernels/gpu/ops.h"

#include <algorithm>

namespace gemv {
namespace {

struct Choice {
    single::Card card;
    few::Cut few_up;
    int leading_bytes;
    down::Cut few_down;
    many::Cut up, down;
    int sorting_warps;
};

bool is_few(const experts_shape &s) {
    // No tensor copy brings down.cuh a row that ends inside a chunk, and gathering many is slow.
    const Product down = {s.down_dtype, DCD_BF16, 0, s.hidden, s.width};
    if (down.padded_k() != s.width && int64_t{s.hidden} * s.width > 1 << 18) return false;
    // down.cuh's ring for more than 8 tokens would not fit in 99 KiB.
    return s.tokens <= (cuda_chip.wgmma ? few::MOST_TOKENS : OCTET) &&
           s.tokens * s.picks <= FEW_PICKS && s.experts <= FEW_EXPERTS &&
           s.width < INT32_MAX / FEW_PICKS;
}
// Of one part of a call, so that the workspace stays small.
int part_tokens(const experts_shape &s) {
    return std::min(s.tokens, sorted::MOST_PICKS / std::max(s.picks, 1));
}
int part_picks(const experts_shape &s) { return part_tokens(s) * s.picks; }
// One token's picks count as distinct, so that nothing stands between its ids and its weights.
few::Routing routing_of(const experts_shape &s) {
    return s.tokens == 1 ? few::Routing::IDS : few::Routing::PICKS;
}
int most_distinct(const experts_shape &s) {
    return std::max(s.tokens == 1 && is_few(s) ? s.picks : std::min(s.experts, part_picks(s)), 1);
}

// Few tokens all meet every distinct expert. Otherwise N is the average that meet one.
int tokens_of_expert(const experts_shape &s) {
    return is_few(s) ? s.tokens : divide_up(part_picks(s), most_distinct(s));
}
Product up_of(const experts_shape &s) {
    return {s.up_dtype,       DCD_BF16, s.up_scale_rows, 2 * s.width, s.hidden, tokens_of_expert(s),
            most_distinct(s), true,     s.normed};
}
Product down_of(const experts_shape &s) {
    return {s.down_dtype,     DCD_BF16, s.down_scale_rows, s.hidden, s.width, tokens_of_expert(s),
            most_distinct(s), false};
}

Feed up_weights(const experts_args &a, const SlotShape &slot) {
    return describe_weights(up_of(a.shape), slot, a.shape.experts, a.w_up, a.w_up_scale);
}
Feed down_weights(const experts_args &a, const SlotShape &slot) {
    return describe_weights(down_of(a.shape), slot, a.shape.experts, a.w_down, a.w_down_scale);
}
Picks picks_of(const experts_args &a, int tokens, uint64_t *fault) {
    return {a.expert_ids,    a.expert_weights, a.shape.picks, tokens * a.shape.picks,
            a.shape.experts, EXPERTS_IDS,      fault};
}
Outputs hidden_outputs(const experts_shape &s, const operand &hidden) {
    return {{}, {}, {}, hidden, s.width, true, true, down_of(s).format()};
}

template <class Kernel, class Parameters>
dcd_code launch_dependent(Kernel kernel, LaunchShape shape, const Parameters &parameters,
                          const op_context *context, dcd_error *error) {
    shape.dependent = true;
    return launch_kernel(kernel, shape, context->stream, error, parameters);
}

// ---- A single token ----

struct Halves {
    single::Grid up, down;
};

// The first half holds the second back until the picks are there, which may then start early.
// False if the kernel cannot take both.
bool cut_single(const single::Card &card, const experts_args &args, const op_context *context,
                Halves &halves) {
    const experts_shape &s = args.shape;
    const operand hidden = {
        static_cast<char *>(context->workspace), {2 * int64_t{s.width}}, DCD_BF16};
    single::Job &up = halves.up.launch.job = single::describe(
        up_of(s), args.w_up, args.w_up_scale,
        halves.up.launch.route.tokens ? single::Start::ROUTED : single::Start::LATE);
    up.x = stacked(args.x);
    up.norm_weight = args.norm_weight.data;
    up.norm = describe_norm(up_of(s), args.norm_weight, args.norm_eps, args.norm_offset);
    up.y = {args.up_alpha, {}, {}, hidden, s.width, true};
    up.holds_next = halves.up.leads = true;
    single::Job &down = halves.down.launch.job =
        single::describe(down_of(s), args.w_down, args.w_down_scale, single::Start::SUMMED);
    down.x = hidden;
    down.y = {args.down_alpha, {}, stacked(args.residual), stacked(args.out), s.hidden};

    up.picks = down.picks = picks_of(args, 1, context->fault);
    return s.picks && single::cut(card, halves.up) && single::cut(card, halves.down);
}

dcd_code launch_single(const single::Card &card, const Halves &halves, const op_context *context,
                       dcd_error *error) {
    TRY(single::launch(card, halves.up, context->stream, error));
    return single::launch(card, halves.down, context->stream, error);
}

// Whether the first half can choose the picks itself.
bool takes_route(const planned_call &route, const planned_call &experts) {
    const route_args &from = route.checked.args.route;
    const experts_args &to = experts.checked.args.experts;
    const int picks = from.shape.top_k + from.shape.shared;
    const auto misses_x = [&](const operand &written) {
        return written.data >= to.x.data + 2 * int64_t{to.shape.hidden} ||
               written.data + 4 * picks <= to.x.data;
    };
    const auto is_constant = [](const planned_call &call, int tensor, const operand &given) {
        return !given.data || call.context.constants >> tensor & 1;
    };
    return from.tokens == 1 && from.shape.experts <= single::THREADS &&
           from.shape.experts + from.shape.shared <= to.shape.experts && picks == to.shape.picks &&
           from.expert_ids.data == to.expert_ids.data && misses_x(from.expert_ids) &&
           misses_x(from.expert_weights) && is_constant(route, ROUTE_BIAS, from.bias) &&
           is_constant(experts, EXPERTS_NORM_WEIGHT, to.norm_weight) &&
           is_constant(experts, EXPERTS_W_UP, to.w_up) &&
           is_constant(experts, EXPERTS_W_UP_SCALE, to.w_up_scale) &&
           is_constant(experts, EXPERTS_UP_ALPHA, to.up_alpha);
}

// ---- Few tokens ----

using DownKernel = void (*)(down::Job);

DownKernel down_kernel(const experts_shape &s, const down::Cut &cut) {
    return with_format<__nv_bfloat16>(down_of(s).format(), [&](auto chosen) -> DownKernel {
        constexpr Format FORMAT = decltype(chosen)::value;
        if (s.tokens > OCTET) return down::sum_experts<FORMAT, 2>;
        return cut.follows ? down::sum_experts<FORMAT, 1>
                           : down::sum_experts<FORMAT, 1, FORMAT == Format::NVFP4>;
    });
}

operand take_hidden(Workspace &workspace, const experts_shape &s) {
    const int64_t row = 2 * down_of(s).padded_k();
    return {workspace.take<char>(most_distinct(s) * s.tokens * row),
            {row, most_distinct(s) * row},
            DCD_BF16};
}

SlotShape down_slot(const experts_shape &s, const down::Cut &cut) {
    return shape_weights(down_of(s), TILE_ROWS, 1 << cut.box_shift, MATH_WARPS >> cut.box_shift);
}

// Shared memory holds Control, the two rings, the shares, the alphas and the sums.
down::Cut cut_down(const device_info *device, const experts_shape &s, bool follows) {
    constexpr int X_PADDING = 64; // keeps two tokens' loads in different banks
    const int groups = divide_up(s.tokens, OCTET), chunks = down_of(s).chunks();
    const int shares = part_picks(s) * groups * OCTET * int(sizeof(float));
    const int alphas = most_distinct(s) * TILE_ROWS * int(sizeof(float));
    const int all_sums = groups * 4 * sums::PAIR_BYTES;
    down::Cut cut = {};
    while (cut.box_shift < 3 && chunks % (2 << cut.box_shift) == 0) cut.box_shift++;
    cut.row_boxes = chunks >> cut.box_shift;
    cut.step_experts = (MATH_WARPS >> cut.box_shift) / cut.row_boxes;
    cut.step_boxes = (MATH_WARPS >> cut.box_shift) % cut.row_boxes;
    cut.x_pitch = MATH_WARPS * 2 * chunk_values(down_of(s).format()) + X_PADDING;
    RingShape &w = cut.w_ring, &x = cut.x_ring;
    w = {sizeof(down::Control), 1, down_slot(s, cut).bytes};
    x = {0, 1, s.tokens * cut.x_pitch};
    const int budget = follows ? half_of_shared(device) - BOX_ALIGN : device->shared_bytes;
    int left = budget - w.at - w.slot_bytes - x.slot_bytes - shares - alphas - all_sums;
    const auto grow = [&](RingShape &ring, int slots) {
        for (; ring.slots < slots && left >= ring.slot_bytes; ring.slots++) left -= ring.slot_bytes;
    };
    grow(w, 2), grow(x, 2), grow(w, 4), grow(x, 3), grow(w, 6), grow(x, MAX_SLOTS);
    x.at = w.at + w.slots * w.slot_bytes;
    cut.shares_at = x.at + x.slots * x.slot_bytes;
    cut.alphas_at = cut.shares_at + shares;
    cut.sums_at = cut.alphas_at + alphas;
    cut.shared_bytes =
        std::max(cut.sums_at + all_sums, follows ? 0 : half_of_shared(device) + BOX_ALIGN);
    cut.blocks = device->processors;
    cut.follows = follows;
    return cut;
}

dcd_code plan_few(const device_info *device, const experts_shape &s, Choice &choice,
                  Workspace &workspace, dcd_error *error) {
    take_hidden(workspace, s);
    TRY(single::plan(device, up_of(s), &choice.card, error));
    if (choice.card.processors) TRY(single::plan(device, down_of(s), &choice.card, error));

    few::Cuts cuts;
    TRY(few::plan(device, up_of(s), routing_of(s), &cuts, error));
    choice.few_up = cuts.beside;
    choice.leading_bytes = cuts.leading_bytes;
    // It can follow only a kernel with one block on each SM, and only with rings of some depth.
    down::Cut &down = choice.few_down = cut_down(device, s, true);
    if (!cuts.leading_bytes || s.tokens > OCTET || down.w_ring.slots < 3 || down.x_ring.slots < 2)
        down = cut_down(device, s, false);
    return prepare_kernel(down_kernel(s, down), device, error);
}

dcd_code launch_few(const Choice &choice, const experts_args &args, const op_context *context,
                    dcd_error *error) {
    const experts_shape &s = args.shape;
    const Product product = up_of(s);
    Workspace workspace = {static_cast<char *>(context->workspace)};
    const operand hidden = take_hidden(workspace, s);
    const Picks picks = picks_of(args, s.tokens, context->fault);
    few::Job up = {up_weights(args, few::weight_slot(product, choice.few_up)),
                   describe_tokens(product, shape_tokens(product, 1 << choice.few_up.part_shift),
                                   stacked(args.x), args.norm_weight),
                   choice.few_up,
                   describe_norm(product, args.norm_weight, args.norm_eps, args.norm_offset),
                   hidden_outputs(s, hidden),
                   picks,
                   routing_of(s),
                   s.tokens == 1 ? s.picks : 0,
                   s.tokens};
    up.y.alpha = args.up_alpha;
    up.shared_x = up.holds_next = true;
    TRY(few::launch(product, up, choice.leading_bytes, context->stream, error));

    const down::Cut &cut = choice.few_down;
    const down::Job down = {
        down_weights(args, down_slot(s, cut)),
        cut,
        hidden,
        s.width / OCTET,
        s.tokens,
        s.hidden / TILE_ROWS,
        {args.down_alpha, {}, stacked(args.residual), stacked(args.out), s.hidden},
        picks};
    return launch_dependent(down_kernel(s, cut),
                            {dim3(cut.blocks), dim3(block_threads()), size_t(cut.shared_bytes)},
                            down, context, error);
}

// ---- Many tokens ----

// The kernels' parameters, as far as they name the workspace.
struct Sorted {
    sorted::Sorting sorting = {};
    many::Job up = {}, down = {};

    Sorted(const Choice &choice, const experts_shape &s, Workspace &workspace) {
        const int picks = part_picks(s), distinct = most_distinct(s);
        const int rows = round_up(picks + distinct * (ROW_GROUP - 1), ROW_GROUP);
        sorting.group_tokens = std::min(choice.up.group_tokens, choice.down.group_tokens);
        sorting.warps = choice.sorting_warps;
        sorting.rows = workspace.take<int>(picks);
        sorting.groups = workspace.take<many::Group>(distinct + picks / sorting.group_tokens);
        sorting.group_count = workspace.take<int>(1);
        up.cut = choice.up;
        down.cut = choice.down;
        up.x = many::take_packed(workspace, up_of(s), rows);
        up.next = down.x = many::take_packed(workspace, down_of(s), rows);
        up.y = hidden_outputs(s, {});
        const int64_t row_bytes = int64_t{s.hidden} * sizeof(float);
        down.y = {{},
                  {},
                  {},
                  {workspace.take<char>(rows * row_bytes), {0, row_bytes}, DCD_F32},
                  s.hidden};
        for (many::Job *job : {&up, &down}) {
            many::take_partials(workspace, *job);
            sorting.arrivals[job == &down] = job->arrivals;
            sorting.arrival_counts[job == &down] =
                job->cut.splits ? job->cut.blocks * MATH_WARPS : 0;
            job->groups = sorting.groups;
            job->group_count = sorting.group_count;
            job->early = true;
        }
    }
};

dcd_code plan_many(const device_info *device, const experts_shape &s, Choice &choice,
                   Workspace &workspace, dcd_error *error) {
    int &warps = choice.sorting_warps;
    warps = std::clamp(divide_up(part_picks(s), WARP_SIZE), 1, sorted::SORT_THREADS / WARP_SIZE);
    while (warps > 1 && sorted::sorting_bytes(part_picks(s), s.experts, warps) + 1024 >
                            size_t(device->shared_bytes))
        warps--;
    TRY(many::plan_groups(device, up_of(s), &choice.up, error));
    TRY(many::plan_groups(device, down_of(s), &choice.down, error));
    const Sorted counted(choice, s, workspace);
    TRY(prepare_kernel(sorted::sort_picks, device, error));
    TRY(prepare_kernel(sorted::spread_tokens, device, error));
    return prepare_kernel(sorted::sum_results, device, error);
}

dcd_code launch_part(const Choice &choice, const experts_args &args, int first,
                     const op_context *context, dcd_error *error) {
    using namespace sorted;
    const experts_shape &s = args.shape;
    const int tokens = std::min(part_tokens(s), s.tokens - first);
    Workspace workspace = {static_cast<char *>(context->workspace)};
    Sorted part(choice, s, workspace);
    Sorting &sorting = part.sorting;
    sorting.picks = picks_of(args, tokens, context->fault);
    sorting.first_pick = first * s.picks;
    part.up.w = up_weights(args, many::weight_slot(up_of(s)));
    part.up.y.alpha = args.up_alpha;
    part.down.w = down_weights(args, many::weight_slot(down_of(s)));
    part.down.y.alpha = args.down_alpha;
    const Tokens x = describe_unpacked(up_of(s), stacked(from(args.x, 0, first)), args.norm_weight,
                                       args.norm_eps, args.norm_offset);
    const Spreading spreading = {x, part.up.x, part.down.x, s.width / OCTET, sorting.rows, s.picks};
    Summing summing = {reinterpret_cast<const float *>(part.down.y.out.data),
                       sorting.rows,
                       sorting.picks,
                       stacked(from(args.residual, 0, first)),
                       stacked(from(args.out, 0, first)),
                       s.hidden};
    summing.picks.weights = from(args.expert_weights, 0, first);

    TRY(launch_dependent(
        sort_picks,
        {dim3(1), dim3(SORT_THREADS), sorting_bytes(sorting.picks.count, s.experts, sorting.warps)},
        sorting, context, error));
    TRY(launch_dependent(
        spread_tokens,
        {dim3(tokens), dim3(std::min(round_up(part.up.x.places, WARP_SIZE), PACK_THREADS))},
        spreading, context, error));
    TRY(many::launch(up_of(s), part.up, context->stream, error));
    TRY(many::launch(down_of(s), part.down, context->stream, error));
    const int across = std::min(divide_up(s.hidden / 4, SUM_THREADS), 8);
    return launch_dependent(sum_results, {dim3(tokens, across), dim3(SUM_THREADS)}, summing,
                            context, error);
}

// ---- The op ----

dcd_code plan(const device_info *device, const op_shape *op, op_plan *plan, dcd_error *error) {
    Choice choice = {};
    Workspace workspace;
    TRY((is_few(op->experts) ? plan_few : plan_many)(device, op->experts, choice, workspace,
                                                     error));
    plan->workspace_bytes = workspace.bytes;
    store_choice(plan, choice);
    return DCD_OK;
}

dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                dcd_error *error) {
    const experts_args &args = op->experts;
    const Choice choice = load_choice<Choice>(plan);
    if (Halves halves = {}; cut_single(choice.card, args, context, halves))
        return launch_single(choice.card, halves, context, error);
    if (is_few(args.shape)) return launch_few(choice, args, context, error);
    for (int first = 0; first < args.shape.tokens; first += part_tokens(args.shape))
        TRY(launch_part(choice, args, first, context, error));
    return DCD_OK;
}

} // namespace

dcd_code join_experts(const planned_call *calls, int *joined, dcd_error *error) {
    const single::Card card = load_choice<Choice>(&calls[1].plan).card;
    Halves halves = {};
    halves.up.launch.route = calls[0].checked.args.route;
    if (!takes_route(calls[0], calls[1]) ||
        !cut_single(card, calls[1].checked.args.experts, &calls[1].context, halves))
        return DCD_OK;
    *joined = 2;
    return launch_single(card, halves, &calls[1].context, error);
}

} // namespace gemv

VENDOR_KERNEL(experts, gemv::plan, gemv::launch);
