// Cuts a product of few tokens up for few.cuh, and shares out an SM's memory.
#include "kernels/cuda/gemv/few.cuh"
#include "kernels/cuda/gemv/products.cuh"

#include <algorithm>

namespace gemv::few {
namespace {

using Kernel = void (*)(Job);

constexpr int X_BYTES_AHEAD = 48 << 10;

template <class Half, Format FORMAT, bool NVFP4_X = false>
Kernel kernel_of(int tokens, bool roomy) {
    if (tokens > OCTET) return multiply_few<Half, FORMAT, NVFP4_X, 2>;
    return roomy ? multiply_few<Half, FORMAT, NVFP4_X, 1, FORMAT == Format::NVFP4>
                 : multiply_few<Half, FORMAT, NVFP4_X, 1>;
}

template <class Half> Kernel kernel_in(const Product &p, bool roomy) {
    return with_format<Half>(p.format(), [&](auto format) {
        return kernel_of<Half, decltype(format)::value>(p.n, roomy);
    });
}

Kernel kernel_for(const Product &p, const Cut &cut) {
    if (p.x_dtype == DCD_E2M1) return kernel_of<__half, Format::NVFP4, true>(p.n, cut.roomy);
    return p.in_bf16() ? kernel_in<__nv_bfloat16>(p, cut.roomy) : kernel_in<__half>(p, cut.roomy);
}

// This fixes the order of the sums, so it may look at nothing but K and the weights' type.
void split_row(const Product &p, Cut &cut) {
    cut.chunks = p.chunks();
    while (1 << cut.part_shift < std::min(cut.chunks, MATH_WARPS)) cut.part_shift++;
    cut.steps = divide_up(cut.chunks, 1 << cut.part_shift);
    cut.strips = divide_up(p.tiles(), 1 << cut.tile_shift());
}

// Shared memory holds Control, the weights' ring, x's ring and a panel's sums.
Cut share_memory(const Product &p, Cut cut, int budget, int most_slots) {
    RingShape &w = cut.w_ring, &x = cut.x_ring;
    w = {sizeof(Control), 1, weight_slot(p, cut).bytes};
    x = {0, 1, shape_tokens(p, 1 << cut.part_shift).bytes};
    cut.strip_sums = divide_up(p.n, 2) * sums::PAIR_BYTES;
    cut.panel_strips = 1;
    int left = budget - w.at - w.slot_bytes - x.slot_bytes - cut.strip_sums;
    const auto grow = [&](int &count, int64_t wanted, int bytes) {
        for (; count < wanted && left >= bytes; count++) left -= bytes;
    };

    // The end of a panel costs as much as a slot or two. A thread finishes one column of it.
    const int strip_columns = (p.gated ? TILE_ROWS / 2 : TILE_ROWS) << cut.tile_shift();
    const int64_t run = divide_up<int64_t>(int64_t{cut.strips} * p.l, cut.blocks);
    const int64_t panel = std::min<int64_t>(run, MATH_THREADS / strip_columns);
    // A small x comes all at once. A large one would hold up the first weights.
    const int x_slots = std::clamp(X_BYTES_AHEAD / x.slot_bytes, 2, MAX_SLOTS);
    const int x_wanted = std::min(x_slots, cut.steps == 1 && p.l > 1 && !p.gated ? 2 : cut.steps);
    if (budget <= LEAST_SHARED_BYTES) { // each panel reads all of x
        grow(w.slots, 2, w.slot_bytes);
        grow(cut.panel_strips, std::min<int64_t>(panel, 4), cut.strip_sums);
    }
    grow(w.slots, 3, w.slot_bytes);
    grow(cut.panel_strips, std::min<int64_t>(panel, 8), cut.strip_sums);
    grow(x.slots, std::min(x_wanted, 2), x.slot_bytes);
    grow(w.slots, std::min(most_slots, 4), w.slot_bytes);
    grow(cut.panel_strips, panel, cut.strip_sums);
    grow(x.slots, x_wanted, x.slot_bytes);
    grow(w.slots, most_slots, w.slot_bytes);

    cut.panel_strips = int(divide_up(run, divide_up<int64_t>(run, cut.panel_strips)));
    while (1 << cut.column_shift < cut.panel_strips * strip_columns) cut.column_shift++;
    x.at = w.at + w.slots * w.slot_bytes;
    cut.sums_at = x.at + x.slots * x.slot_bytes;
    cut.shared_bytes = budget - left;
    return cut;
}

} // namespace

SlotShape weight_slot(const Product &p, const Cut &cut) {
    return shape_weights(p, TILE_ROWS << cut.tile_shift(), 1 << cut.part_shift);
}

dcd_code plan(const device_info *device, const Product &p, Routing routing, Cuts *cuts,
              dcd_error *error) {
    Cut cut = {};
    split_row(p, cut);
    cut.blocks = device->processors;
    // A block keeps the ids of all the matrices that it touches.
    if (routing == Routing::IDS) cut.blocks = std::max(cut.blocks, divide_up(p.l, FEW_PICKS - 2));
    // With fewer slots in flight the first one comes sooner, which pays in a short call.
    const bool brief = p.n <= 2 && int64_t{cut.strips} * p.l * cut.steps <= 8 * cut.blocks;
    cuts->alone = share_memory(p, cut, device->shared_bytes, brief ? 3 : 4);
    cuts->alone.roomy = p.format() == Format::NVFP4;
    // Widening NVFP4 takes longer than loading it, so a long call gains nothing from an early
    // start.
    const int64_t run = int64_t{cut.strips} * p.l / cut.blocks;
    const bool widens_long = cuts->alone.roomy && run >= 3 && run * cut.steps >= 20;
    const bool shares = p.n <= OCTET && cuda_chip.wgmma && !widens_long;
    cuts->beside =
        shares ? share_memory(p, cut, half_of_shared(device) - BOX_ALIGN, 6) : cuts->alone;
    cuts->leading_bytes = cuda_chip.wgmma && !widens_long && cut.blocks == device->processors
                              ? half_of_shared(device) + BOX_ALIGN
                              : 0;
    TRY(prepare_feeds(error));
    TRY(prepare_kernel(kernel_for(p, cuts->beside), device, error));
    return prepare_kernel(kernel_for(p, cuts->alone), device, error);
}

dcd_code launch(const Product &p, Job job, int least_bytes, backend_stream *stream,
                dcd_error *error) {
    const int64_t strips = int64_t{job.cut.strips} * job.l;
    job.each = int(strips / job.cut.blocks);
    job.extra = int(strips % job.cut.blocks);
    // A leader's idle blocks stay, or its follower would put two blocks on their SMs.
    const int blocks = job.each || least_bytes || job.routing == Routing::PICKS
                           ? job.cut.blocks
                           : std::max(job.extra, 1);
    LaunchShape shape = {dim3(blocks), dim3(block_threads()),
                         size_t(std::max(job.cut.shared_bytes, least_bytes))};
    shape.dependent = true;
    return launch_kernel(kernel_for(p, job.cut), shape, stream, error, job);
}

} // namespace gemv::few
