// Cuts a product of few tokens up for few.cuh, and shares out an SM's memory.
#include "kernels/cuda/gemv/few.cuh"
#include "kernels/cuda/gemv/products.cuh"

#include <algorithm>

namespace gemv::few {
namespace {

using Kernel = void (*)(Job);

constexpr int X_BYTES_AHEAD = 48 << 10;

template <class Half, Format FORMAT, bool NVFP4_X = false>
Kernel kernel_of(const Cut &cut, Routing routing) {
    constexpr bool NVFP4 = FORMAT == Format::NVFP4;
    if constexpr (IS_BF16<Half>)
        if (routing == Routing::PICKS)
            return cut.slice > OCTET ? multiply_few < Half, FORMAT, false, NVFP4 ? 1 : 2,
                   Form::LISTED >    : multiply_few<Half, FORMAT, false, 1, Form::LISTED>;
    if constexpr (FORMAT == Format::BF16)
        if (cut.slice > MOST_TOKENS) return multiply_few<Half, FORMAT, false, 4, Form::ROOMY>;
    if (cut.slice > OCTET) return multiply_few<Half, FORMAT, NVFP4_X, 2, Form::ROOMY>;
    if constexpr (NVFP4)
        if (cut.roomy) return multiply_few<Half, FORMAT, NVFP4_X, 1, Form::ROOMY>;
    return multiply_few<Half, FORMAT, NVFP4_X, 1, Form::SHARING>;
}

template <class Half> Kernel kernel_in(const Product &p, const Cut &cut, Routing routing) {
    return with_format<Half>(p.format(), [&](auto format) {
        return kernel_of<Half, decltype(format)::value>(cut, routing);
    });
}

Kernel kernel_for(const Product &p, const Cut &cut, Routing routing) {
    if (p.x_dtype == DCD_E2M1) return kernel_of<__half, Format::NVFP4, true>(cut, routing);
    return p.in_bf16() ? kernel_in<__nv_bfloat16>(p, cut, routing)
                       : kernel_in<__half>(p, cut, routing);
}

// With fewer parts a slot has more tiles, so x and the sums take less room for each. That pays
// where room is short, if whole strips still share out evenly.
int most_parts(const device_info *device, const Product &p, Routing routing) {
    if (cuda_chip.wgmma || device->shared_bytes > LEAST_SHARED_BYTES || p.format() < Format::E4M3 ||
        routing == Routing::PICKS)
        return MATH_WARPS;
    const int64_t run = divide_up<int64_t>(int64_t{p.tiles()} * p.l, device->processors);
    const auto suits = [&](int64_t tiles) { // of a strip
        return run >= 2 * tiles && p.tiles() >= 16 * tiles && 8 * round_up(run, tiles) <= 9 * run;
    };
    return p.format() == Format::NVFP4 && run >= 12 && suits(4) ? 2 : suits(2) ? 4 : MATH_WARPS;
}

// This fixes the order of the sums, so neither it nor `most_parts` may look at N.
void split_row(const Product &p, int most_parts, Cut &cut) {
    cut.middle = cut.chunks = p.chunks();
    while (1 << cut.part_shift < std::min(cut.chunks, most_parts)) cut.part_shift++;
    cut.steps = divide_up(cut.chunks, 1 << cut.part_shift);
    cut.strips = divide_up(p.tiles(), 1 << cut.tile_shift());
}

// Of strips, for a block or a pair. A pair's run lies in one matrix.
int64_t longest_run(const Product &p, const Cut &cut) {
    return cut.paired ? divide_up(cut.strips, cut.blocks / 2 / p.l)
                      : divide_up<int64_t>(int64_t{cut.strips} * p.l, cut.blocks);
}

// A rough model of a block's time in ns. Where it has few strips, x is much of what it reads, and
// one strip more than the average is much of its time.
double time_of(const Product &p, const Cut &cut) {
    constexpr double L2_BYTES = 40, EXCHANGE = 500; // a ns, to one SM; and between a pair
    const int values = chunk_values(p.format()), groups = divide_up(cut.slice, OCTET);
    const int chunks = std::max(cut.middle, cut.chunks - cut.middle);
    const double tiles = longest_run(p, cut) << cut.tile_shift();
    const double loading = (tiles * TILE_ROWS * LINE_BYTES + 2.0 * cut.slice * values) / L2_BYTES;
    const double multiplying = tiles * values * (0.22 + 0.07 * groups);
    return chunks * (std::max(loading, multiplying) + std::min(loading, multiplying) / 4) +
           cut.paired * EXCHANGE;
}

// A pair needs a roomy kernel, and all of its sums must fit one panel.
bool can_pair(const Product &p, const Cut &cut) {
    constexpr int MOST_SUMS = 96; // strips times tokens
    return cuda_chip.wgmma && (cut.slice > OCTET || p.format() == Format::NVFP4) && !p.gated &&
           !p.normed && cut.parts() == MATH_WARPS && cut.chunks >= 2 * MATH_WARPS &&
           2 * p.l <= cut.blocks && longest_run(p, cut) * std::max(cut.slice, OCTET) <= MOST_SUMS;
}

// Tries slices of the tokens, and pairs of blocks.
Cut share_work(const Product &p, bool any_order, const Cut &whole) {
    Cut best = {};
    const auto consider = [&](const Cut &cut) {
        if (!best.blocks || time_of(p, cut) < time_of(p, best)) best = cut;
    };
    for (int tokens = MOST_TOKENS; tokens <= widest_slice(p); tokens *= 2) {
        Cut cut = whole;
        const int slices = divide_up(p.n, tokens);
        cut.slice = divide_up(p.n, slices);
        cut.blocks /= slices;
        consider(cut);
        cut.paired = 1;
        cut.blocks -= cut.blocks % 2;
        cut.middle = cut.steps / 2 * MATH_WARPS;
        if (any_order && can_pair(p, cut)) consider(cut);
    }
    return best;
}

// Shared memory holds Control, the weights' ring and x's, and then a panel's sums, its factors and
// a pair's inbox.
Cut share_memory(const Product &p, Routing routing, Cut cut, int budget, int most_slots) {
    constexpr int TILE_BYTES = TILE_ROWS / 2 * sizeof(float4); // of factors, or of letters
    RingShape &w = cut.w_ring, &x = cut.x_ring;
    w = {int(sizeof(Control) + (routing == Routing::NONE ? 0 : sizeof(Picked))), 1,
         weight_slot(p, cut).bytes};
    x = {0, 1, token_slot(p, cut, routing).bytes};
    // A listed panel may have more strips than `panel_strips`: see Panel::measure.
    const bool listed = routing == Routing::PICKS;
    while (2 << cut.pair_shift < cut.slice) cut.pair_shift++;
    cut.strip_sums = (listed ? 1 << cut.pair_shift : divide_up(cut.slice, 2)) * sums::PAIR_BYTES;
    const int strip_factors = TILE_BYTES << cut.tile_shift();
    const int strip_bytes =
        cut.strip_sums + (listed ? 0 : strip_factors) + (cut.paired * TILE_BYTES << cut.pair_shift);
    const int64_t run = longest_run(p, cut);
    cut.panel_strips = cut.paired ? int(run) : 1;
    int left = budget - w.at - w.slot_bytes - x.slot_bytes - cut.panel_strips * strip_bytes -
               (listed ? PANEL_TILES * TILE_BYTES : 0);
    const auto grow = [&](int &count, int64_t wanted, int bytes) {
        for (; count < wanted && left >= bytes; count++) left -= bytes;
    };

    // The end of a panel costs as much as a slot or two.
    const int64_t panel = std::min<int64_t>(run, PANEL_TILES >> cut.tile_shift());
    // A small x comes all at once. A large one would hold up the first weights.
    const int x_slots = std::clamp(X_BYTES_AHEAD / x.slot_bytes, 2, MAX_SLOTS);
    const int x_wanted = std::min(x_slots, cut.steps == 1 && p.l > 1 && !p.gated ? 2 : cut.steps);
    if (budget <= LEAST_SHARED_BYTES) { // each panel reads all of x
        grow(w.slots, 2, w.slot_bytes);
        if (cut.slice > OCTET && cut.steps > 1 && cut.tile_shift()) { // a step has two slots of x
            grow(x.slots, 2, x.slot_bytes);
            grow(cut.panel_strips, std::min<int64_t>(panel, 2), strip_bytes);
            grow(w.slots, 3, w.slot_bytes);
            if (w.slots == 3) grow(x.slots, 3, x.slot_bytes);
        }
        grow(cut.panel_strips, std::min<int64_t>(panel, 4), strip_bytes);
    }
    grow(w.slots, 3, w.slot_bytes);
    grow(cut.panel_strips, std::min<int64_t>(panel, 8), strip_bytes);
    // A large x is free again after a step's first strip, and the next can come during the others.
    if (x.slot_bytes > X_BYTES_AHEAD && panel >= 4) grow(w.slots, most_slots, w.slot_bytes);
    grow(x.slots, std::min(x_wanted, 2), x.slot_bytes);
    grow(w.slots, std::min(most_slots, 4), w.slot_bytes);
    grow(cut.panel_strips, panel, strip_bytes);
    grow(x.slots, x_wanted, x.slot_bytes);
    grow(w.slots, most_slots, w.slot_bytes);

    if (!listed) cut.panel_strips = int(divide_up(run, divide_up<int64_t>(run, cut.panel_strips)));
    x.at = w.at + w.slots * w.slot_bytes;
    cut.sums_at = x.at + x.slots * x.slot_bytes;
    cut.factors_at = cut.sums_at + cut.panel_strips * cut.strip_sums;
    cut.inbox_at = cut.factors_at + cut.panel_strips * strip_factors;
    cut.shared_bytes = budget - left;
    return cut;
}

} // namespace

int widest_slice(const Product &p) {
    return cuda_chip.wgmma && p.format() == Format::BF16 ? MOST_SLICE : MOST_TOKENS;
}

SlotShape weight_slot(const Product &p, const Cut &cut) {
    return shape_weights(p, TILE_ROWS << cut.tile_shift(), 1 << cut.part_shift);
}

SlotShape token_slot(Product p, const Cut &cut, Routing routing) {
    p.n = cut.slice;
    return shape_tokens(p, 1 << cut.part_shift, routing == Routing::PICKS);
}

dcd_code plan(const device_info *device, const Product &p, Routing routing, bool any_order,
              Cuts *cuts, dcd_error *error) {
    Cut cut = {};
    split_row(p, most_parts(device, p, routing), cut);
    cut.slice = p.n;
    cut.blocks = device->processors;
    // A block keeps the ids of all the matrices that it touches.
    if (routing == Routing::IDS)
        cut.blocks = std::max(cut.blocks, divide_up(p.l, MATH_THREADS - 2));
    if (routing == Routing::NONE) cut = share_work(p, any_order, cut);

    const int64_t run = longest_run(p, cut), slots = run * cut.steps >> cut.paired;
    const bool nvfp4 = p.format() == Format::NVFP4;
    // With fewer slots in flight the first one comes sooner, which pays in a short call.
    const bool brief = (p.n <= 2 && slots <= 8) || (nvfp4 && slots <= 16);
    cuts->alone = share_memory(p, routing, cut, device->shared_bytes, brief ? 3 : 4);
    cuts->alone.roomy = true;
    const bool shares = p.n <= OCTET && cuda_chip.wgmma && !cut.paired && routing != Routing::PICKS;
    cuts->beside =
        shares ? share_memory(p, routing, cut, half_of_shared(device) - BOX_ALIGN, 6) : cuts->alone;
    // Widening NVFP4 takes longer than loading it, so a long call gains nothing from an early
    // start.
    cuts->widens_long = nvfp4 && run >= 3 && slots >= 20;
    cuts->leading_bytes = cuda_chip.wgmma && !cuts->widens_long && cut.blocks <= device->processors
                              ? half_of_shared(device) + BOX_ALIGN
                              : 0;
    TRY(prepare_feeds(error));
    TRY(prepare_kernel(kernel_for(p, cuts->beside, routing), device, error));
    return prepare_kernel(kernel_for(p, cuts->alone, routing), device, error);
}

dcd_code launch(const Product &p, Job job, int least_bytes, backend_stream *stream,
                dcd_error *error) {
    const Cut &cut = job.cut;
    const bool listed = job.routing == Routing::PICKS;
    int runs = cut.blocks >> cut.paired;
    int64_t strips = int64_t{cut.strips} * job.l;
    // A run that passes from one x to another has a panel more.
    if (job.l > 1 && job.l <= runs && (cut.paired || !job.shared_x) &&
        divide_up(cut.strips, runs / job.l) == longest_run(p, cut))
        runs = job.runs_of_l = runs / job.l, strips = cut.strips;
    job.each = int(strips / runs);
    job.extra = int(strips % runs);
    // A leader's idle blocks stay, or its follower would put two blocks on their SMs.
    const int blocks = job.each || job.runs_of_l || least_bytes || listed
                           ? cut.blocks
                           : std::max(job.extra, 1) << cut.paired;
    LaunchShape shape = {dim3(blocks, listed ? 1 : divide_up(job.n, cut.slice)),
                         dim3(block_threads()), size_t(std::max(cut.shared_bytes, least_bytes))};
    shape.cluster = 1 << cut.paired;
    shape.dependent = true;
    return launch_kernel(kernel_for(p, cut, job.routing), shape, stream, error, job);
}

} // namespace gemv::few
