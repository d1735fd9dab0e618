// experts on the host. A few tokens take two kernels: a GEMV over the groups that share an
// expert, and down.cuh. More are sorted by expert, and go through two grouped products.
#include "kernels/cuda/experts/down.cuh"
#include "kernels/cuda/experts/sort.cuh"
#include "kernels/cuda/gemv/products.cuh"
#include "kernels/gpu/ops.h"

#include <algorithm>

namespace gemv {
namespace {

struct FewCuts {
    few::Cut up;
    down::Cut down;
    int leading_bytes;
};
struct ManyCuts {
    many::Cut up, down;
    int sorting_warps;
};
struct Choice {
    single::Card card;
    bool is_few;
    union {
        FewCuts few;
        ManyCuts many;
    };
};

// Of one part of a call, so that the workspace stays small.
int part_tokens(const experts_shape &s) {
    return std::min(s.tokens, sorted::MOST_PICKS / std::max(s.picks, 1));
}
int part_picks(const experts_shape &s) { return part_tokens(s) * s.picks; }
int most_distinct(const experts_shape &s) {
    return std::max(std::min(s.experts, part_picks(s)), 1);
}

// The tokens that meet an expert, on average.
int tokens_of_expert(const experts_shape &s) { return divide_up(part_picks(s), most_distinct(s)); }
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

// Its picks count as distinct, so that nothing stands between its ids and its weights.
Product of_one_token(Product product, const experts_shape &s) {
    product.n = s.tokens, product.l = std::max(s.picks, 1);
    return product;
}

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
        of_one_token(up_of(s), s), args.w_up, args.w_up_scale,
        halves.up.launch.route.tokens ? single::Start::ROUTED : single::Start::LATE);
    up.x = stacked(args.x);
    up.norm_weight = args.norm_weight.data;
    up.norm = describe_norm(up_of(s), args.norm_weight, args.norm_eps, args.norm_offset);
    up.y = {args.up_alpha, {}, {}, hidden, s.width, true};
    up.holds_next = halves.up.leads = true;
    single::Job &down = halves.down.launch.job = single::describe(
        of_one_token(down_of(s), s), args.w_down, args.w_down_scale, single::Start::SUMMED);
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

// NVFP4 has no time for a second mma. Without wgmma there may be only 99 KiB, where half as many
// tokens leave room for a second slot.
int group_shift(const experts_shape &s) {
    const bool nvfp4 = s.up_dtype == DCD_E2M1 || s.down_dtype == DCD_E2M1;
    if (nvfp4) return cuda_chip.wgmma ? 3 : 2;
    return cuda_chip.wgmma && s.tokens > OCTET ? 4 : 3;
}
int most_groups(const experts_shape &s) {
    return most_distinct(s) + (std::max(part_picks(s) - most_distinct(s), 0) >> group_shift(s));
}
Product of_groups(Product product, const experts_shape &s) {
    product.n = std::min(s.tokens, 1 << group_shift(s)), product.l = most_groups(s);
    return product;
}

bool is_few(const device_info *device, const experts_shape &s) {
    const int seats = 1 << group_shift(s);
    const int part = cuda_chip.wgmma ? 1 : 2; // for the tables to fit 99 KiB
    if (s.tokens > (cuda_chip.wgmma ? FEW_TAKERS : 16) || s.tokens * s.picks > FEW_PICKS / part ||
        s.experts > FEW_EXPERTS || s.width >= INT32_MAX / FEW_PICKS / MATH_WARPS)
        return false;
    // Rows of tokens that end inside a line have no tensor map, nor NVFP4's scales whole words.
    const Product up = up_of(s), down = down_of(s);
    if (s.hidden % 64 || s.width % 64) return int64_t{s.hidden} * s.width <= 1 << 18;
    // Sorting costs as much as some 30 slots on each SM. But each group of an expert reads it
    // again.
    const int sms = device->processors;
    const double slots = up.l *
                         (double(up.tiles()) * up.chunks() + double(down.tiles()) * down.chunks()) /
                         MATH_WARPS / sms;
    const double groups = s.tokens > seats ? std::max(double(up.n) / seats + 0.4, 1.0) : 1;
    const double when_sorted = up.format() == Format::NVFP4 ? 1.3 : 1.08;
    return s.tokens == 1 || slots * (groups - when_sorted) < 30;
}

using DownKernel = void (*)(down::Job);

DownKernel down_kernel(const experts_shape &s, const down::Cut &cut) {
    return with_format<__nv_bfloat16>(down_of(s).format(), [&](auto chosen) -> DownKernel {
        constexpr Format FORMAT = decltype(chosen)::value;
        if constexpr (FORMAT != Format::NVFP4)
            if (cut.seats > OCTET) return down::sum_experts<FORMAT, 2>;
        return down::sum_experts<FORMAT, 1>;
    });
}

// What the two halves keep in the workspace.
struct Between {
    operand hidden; // [group, seat, F], but for the gaps between its boxes
    float4 *partials;
    int *arrivals;

    Between(Workspace &workspace, const experts_shape &s, const down::Cut &cut) {
        const int64_t group_bytes = int64_t{cut.row_boxes} * cut.x_box_bytes;
        hidden = {workspace.take<char>(std::max(most_groups(s), s.picks) * group_bytes),
                  {group_bytes, cut.x_pitch},
                  DCD_BF16};
        partials = workspace.take<float4>(cut.split_slots ? 2 * cut.blocks * MATH_THREADS : 0);
        arrivals = workspace.take<int>(cut.blocks * MATH_WARPS);
    }
};

SlotShape down_slot(const experts_shape &s, const down::Cut &cut) {
    return shape_weights(down_of(s), TILE_ROWS, 1 << cut.box_shift, MATH_WARPS >> cut.box_shift);
}

int box_values(const experts_shape &s, const down::Cut &cut) {
    return chunk_values(down_of(s).format()) << cut.box_shift;
}

// Shared memory holds Control, the two rings, the alphas, the sums and the seats.
down::Cut cut_down(const device_info *device, const experts_shape &s) {
    constexpr int X_PADDING = 64; // keeps two tokens' loads in different banks
    const Product product = of_groups(down_of(s), s);
    const int chunks = product.chunks();
    const int seats =
        (product.l + 1) * int(product.n > OCTET ? sizeof(down::Seats<2>) : sizeof(down::Seats<1>));
    const int alphas = (product.l + 1) * int(sizeof(down::Rows));
    const int all_sums =
        std::max(MATH_WARPS * s.tokens * int(sizeof(down::Rows)), Tally::bytes(s.tokens));
    down::Cut cut = {};
    while (cut.box_shift < 3 && chunks % (2 << cut.box_shift) == 0) cut.box_shift++;
    const int boxes = MATH_WARPS >> cut.box_shift;
    cut.row_boxes = chunks >> cut.box_shift;
    cut.step_groups = boxes / cut.row_boxes;
    cut.step_boxes = boxes % cut.row_boxes;
    cut.group_shift = group_shift(s);
    cut.seats = product.n;
    cut.x_pitch = 2 * box_values(s, cut) + X_PADDING;
    cut.x_box_bytes = cut.seats * cut.x_pitch;
    RingShape &w = cut.w_ring, &x = cut.x_ring;
    w = {sizeof(down::Control), 1, down_slot(s, cut).bytes};
    x = {0, 1, boxes * cut.x_box_bytes};
    int left =
        device->shared_bytes - w.at - w.slot_bytes - x.slot_bytes - seats - alphas - all_sums;
    const auto grow = [&](RingShape &ring, int slots) {
        for (; ring.slots < slots && left >= ring.slot_bytes; ring.slots++) left -= ring.slot_bytes;
    };
    // NVFP4 cannot catch up, and with fewer slots in flight its first one comes sooner.
    const int w_slots = product.format() == Format::NVFP4 ? 4 : 6;
    grow(w, 2), grow(x, 2), grow(w, 4), grow(x, 3), grow(w, w_slots), grow(x, MAX_SLOTS);
    x.at = w.at + w.slots * w.slot_bytes;
    cut.alphas_at = x.at + x.slots * x.slot_bytes;
    cut.sums_at = cut.alphas_at + alphas;
    cut.seats_at = cut.sums_at + all_sums;
    cut.shared_bytes = std::max(cut.seats_at + seats, half_of_shared(device) + BOX_ALIGN);
    cut.most_groups = product.l;
    cut.blocks = device->processors;
    // Sharing tiles saves the idle part of the last round.
    constexpr int SPLIT_SLOTS = 4; // what it costs
    const int idle = round_up(product.tiles(), cut.blocks) - product.tiles();
    if (8 * idle > cut.blocks) cut.split_slots = divide_up(SPLIT_SLOTS * cut.blocks, idle);
    return cut;
}

dcd_code plan_few(const device_info *device, const experts_shape &s, Choice &choice,
                  Workspace &workspace, dcd_error *error) {
    TRY(single::plan(device, of_one_token(up_of(s), s), &choice.card, error));
    if (choice.card.processors)
        TRY(single::plan(device, of_one_token(down_of(s), s), &choice.card, error));

    few::Cuts cuts;
    TRY(few::plan(device, of_groups(up_of(s), s), few::Routing::PICKS, true, &cuts, error));
    few::Cut &up = choice.few.up = cuts.alone;
    up.shared_bytes = std::max(up.shared_bytes, up.sums_at + Tally::bytes(s.tokens));
    choice.few.leading_bytes = cuts.leading_bytes;
    const down::Cut &down = choice.few.down = cut_down(device, s);
    const Between counted(workspace, s, down);
    return prepare_kernel(down_kernel(s, down), device, error);
}

dcd_code launch_few(const Choice &choice, const experts_args &args, const op_context *context,
                    dcd_error *error) {
    const experts_shape &s = args.shape;
    const down::Cut &cut = choice.few.down;
    Product product = up_of(s);
    product.n = s.tokens;
    Workspace workspace = {static_cast<char *>(context->workspace)};
    const Between between(workspace, s, cut);
    const Picks picks = picks_of(args, s.tokens, context->fault);
    few::Job up = {up_weights(args, few::weight_slot(product, choice.few.up)),
                   describe_tokens(product,
                                   few::token_slot(product, choice.few.up, few::Routing::PICKS),
                                   stacked(args.x), args.norm_weight),
                   choice.few.up,
                   describe_norm(product, args.norm_weight, args.norm_eps, args.norm_offset),
                   hidden_outputs(s, between.hidden),
                   picks,
                   few::Routing::PICKS};
    up.y.alpha = args.up_alpha;
    up.holds_next = true;
    up.group_shift = cut.group_shift;
    up.box_shift = __builtin_ctz(box_values(s, cut));
    up.box_gap = cut.x_box_bytes - 2 * box_values(s, cut);
    up.padding_octets = int(down_of(s).padded_k() - s.width) / OCTET;
    up.arrivals = between.arrivals;
    TRY(few::launch(product, up, choice.few.leading_bytes, context->stream, error));

    const down::Job down = {
        down_weights(args, down_slot(s, cut)),
        cut,
        between.hidden.data,
        s.tokens,
        s.hidden / TILE_ROWS,
        {args.down_alpha, {}, stacked(args.residual), stacked(args.out), s.hidden},
        picks,
        between.partials,
        between.arrivals};
    return launch_dependent(down_kernel(s, cut),
                            {dim3(cut.blocks), dim3(down::THREADS), size_t(cut.shared_bytes)}, down,
                            context, error);
}

// ---- Many tokens ----

// The kernels' parameters, as far as they name the workspace.
struct Sorted {
    sorted::Sorting sorting = {};
    many::Job up = {}, down = {};

    Sorted(const Choice &choice, const experts_shape &s, Workspace &workspace) {
        const int picks = part_picks(s), distinct = most_distinct(s);
        const int rows = round_up(picks + distinct * (ROW_GROUP - 1), ROW_GROUP);
        sorting.group_tokens = std::min(choice.many.up.group_tokens, choice.many.down.group_tokens);
        sorting.warps = choice.many.sorting_warps;
        sorting.rows = workspace.take<int>(picks);
        sorting.groups = workspace.take<many::Group>(distinct + picks / sorting.group_tokens);
        sorting.group_count = workspace.take<int>(1);
        up.cut = choice.many.up;
        down.cut = choice.many.down;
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
            sorting.arrival_counts[job == &down] = job->cut.counters();
            job->groups = sorting.groups;
            job->group_count = sorting.group_count;
            job->early = true;
        }
    }
};

dcd_code plan_many(const device_info *device, const experts_shape &s, Choice &choice,
                   Workspace &workspace, dcd_error *error) {
    int &warps = choice.many.sorting_warps;
    warps = std::clamp(divide_up(part_picks(s), WARP_SIZE), 1, sorted::SORT_THREADS / WARP_SIZE);
    while (warps > 1 && sorted::sorting_bytes(part_picks(s), s.experts, warps) + 1024 >
                            size_t(device->shared_bytes))
        warps--;
    TRY(many::plan_groups(device, up_of(s), &choice.many.up, error));
    TRY(many::plan_groups(device, down_of(s), &choice.many.down, error));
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
    choice.is_few = is_few(device, op->experts);
    TRY((choice.is_few ? plan_few : plan_many)(device, op->experts, choice, workspace, error));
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
    if (choice.is_few) return launch_few(choice, args, context, error);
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
