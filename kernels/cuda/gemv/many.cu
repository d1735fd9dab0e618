// Cuts a product of many tokens up for many.cuh, by a rough model of its time in clock cycles.
#include "kernels/cuda/gemv/products.cuh"

#include <algorithm>

namespace gemv::many {
namespace {

using Kernel = void (*)(Job);

template <class Half> Kernel kernel_of(Format format, bool wide) {
    return with_format<Half>(format, [wide](auto chosen) -> Kernel {
        constexpr Format FORMAT = decltype(chosen)::value;
        return wide ? multiply_many<Half, FORMAT, true> : multiply_many<Half, FORMAT, false>;
    });
}

Kernel kernel_for(const Product &p, const Cut &cut) {
    const bool wide = cut.group_tokens > NARROW_TOKENS;
    return p.in_bf16() ? kernel_of<__nv_bfloat16>(p.format(), wide)
                       : kernel_of<__half>(p.format(), wide);
}

int64_t tasks_of(const Product &p, int group_tokens) {
    return int64_t{p.l} * divide_up(p.n, group_tokens) * divide_up(p.tiles(), MATH_WARPS);
}

int most_blocks(const device_info *device, const Product &p, int group_tokens) {
    return device->processors *
           (cuda_chip.wgmma && group_tokens <= NARROW_TOKENS && p.format() >= Format::E4M3 ? 2 : 1);
}

// See Piece::all_chunks.
bool may_split(int64_t tasks, int chunks, int blocks) {
    return tasks * chunks < UINT32_MAX / (blocks + 1);
}

double cycles(const device_info *device, const Product &p, const Cut &cut) {
    constexpr double L2_BYTES = 40, DRAM_BYTES = 1700; // a cycle: to one SM, and to all
    const int values = chunk_values(p.format()), tokens = std::min(p.n, cut.group_tokens);
    const double multiplying = values / 16.0 * cut.group_tokens, widening = 250 + 4.0 * values;
    const double loading = (weight_slot(p).bytes + 2.0 * tokens * values) / L2_BYTES;
    const double chunk =
        std::max({multiplying + widening / 4, multiplying / 2 + widening, loading}) *
        (cut.blocks > device->processors ? 1.4 : 1);

    const int64_t tasks = tasks_of(p, cut.group_tokens),
                  rounds = divide_up<int64_t>(tasks, cut.blocks);
    const double chunks =
        cut.splits ? divide_up<int64_t>(tasks * p.chunks(), cut.blocks) : rounds * p.chunks();
    const double memory =
        double(p.l) * p.tiles() * p.chunks() * TILE_ROWS * LINE_BYTES / DRAM_BYTES;
    const double sharers = divide_up<int64_t>(cut.blocks, tasks) + (cut.blocks % tasks != 0);
    // The widest sums leave no registers for many loads in flight.
    const double partial = 300 + tokens * 512 / L2_BYTES * std::max(1.0, tokens / 128.0);
    const double gathering = cut.splits ? 2000 + (sharers + 1) * partial : 0;
    return std::max(chunks * chunk, memory) + rounds * (300 + 16.0 * tokens) + gathering;
}

// Shared memory holds Control, the tokens' ring, the weights' ring and the turns.
dcd_code share_memory(const device_info *device, const Product &p, Cut *cut, dcd_error *error) {
    const int w_slot = weight_slot(p).bytes;
    const int x_slot = 2 * cut->group_tokens * batch_values(p.format(), cut->group_tokens);
    const int x_slots_of_chunk = 2 * cut->group_tokens * chunk_values(p.format()) / x_slot;
    const int budget =
        cut->blocks > device->processors ? half_of_shared(device) : device->shared_bytes - 2048;
    int left = budget - int(sizeof(Control)) - TURNS_BYTES;
    int w_slots = 0, x_slots = 0;
    // The rings grow in turn. Weights come from further away, so theirs reaches further ahead.
    for (;;) {
        const bool x_next = x_slots < 2 || (w_slots >= 3 && x_slots < 4) ||
                            x_slots < std::min((w_slots - 2) * x_slots_of_chunk, 5);
        if (x_next && left >= x_slot)
            x_slots++, left -= x_slot;
        else if (w_slots < 6 && left >= w_slot)
            w_slots++, left -= w_slot;
        else
            break;
    }
    cut->x_ring = {sizeof(Control), x_slots, x_slot};
    cut->w_ring = {cut->x_ring.at + x_slots * x_slot, w_slots, w_slot};
    cut->turn_at = cut->w_ring.at + w_slots * w_slot;
    cut->shared_bytes = cut->turn_at + TURNS_BYTES;
    TRY(prepare_feeds(error));
    return prepare_kernel(kernel_for(p, *cut), device, error);
}

} // namespace

dcd_code plan(const device_info *device, const Product &p, Cut *best, dcd_error *error) {
    *best = {};
    const auto consider = [&](int tokens, int64_t blocks, bool splits) {
        const Cut cut = {tokens, int(std::min<int64_t>(blocks, most_blocks(device, p, tokens))),
                         splits};
        if (splits && !may_split(tasks_of(p, tokens), p.chunks(), cut.blocks)) return;
        if (!best->blocks || cycles(device, p, cut) < cycles(device, p, *best)) *best = cut;
    };
    for (int tokens = NARROW_TOKENS; tokens <= widest_group(p.format(), cuda_chip.wgmma);
         tokens *= 2) {
        const int64_t tasks = tasks_of(p, tokens), groups = divide_up(p.n, tokens);
        const int most = most_blocks(device, p, tokens);
        consider(tokens, tasks, false);
        for (int sharers = 2; sharers <= p.chunks() && sharers * tasks <= most; sharers++)
            consider(tokens, sharers * tasks, true);
        // With as many blocks for each group, they read the same weights at the same time.
        const int64_t even = most - (groups <= 16 ? most % groups : 0);
        consider(tokens, std::min(even, tasks * p.chunks()), true);
        if (tokens >= p.n) break;
    }
    return share_memory(device, p, best, error);
}

dcd_code plan_groups(const device_info *device, const Product &p, Cut *cut, dcd_error *error) {
    *cut = {NARROW_TOKENS};
    while (cut->group_tokens < std::min(3 * p.n / 2, widest_group(p.format(), cuda_chip.wgmma)))
        cut->group_tokens *= 2;
    cut->blocks = most_blocks(device, p, cut->group_tokens);
    const int64_t tasks = tasks_of(p, cut->group_tokens);
    cut->splits =
        tasks < 3 * cut->blocks && p.chunks() >= 4 && may_split(4 * tasks, p.chunks(), cut->blocks);
    return share_memory(device, p, cut, error);
}

dcd_code launch(const Product &p, Job job, backend_stream *stream, dcd_error *error) {
    const int step = job.cut.splits ? 1 : job.cut.blocks;
    job.chunks = p.chunks();
    job.tiles = p.tiles();
    job.bands = divide_up(job.tiles, MATH_WARPS);
    job.step_groups = step / job.bands;
    job.step_bands = step % job.bands;
    job.groups_of_l = divide_up(job.n, job.cut.group_tokens);
    job.aligned = is_aligned(job.y.out) && is_aligned(job.y.residual);
    job.lean = job.aligned && suits_lean_outlet(job.y);
    job.bare = job.y.out.dtype == DCD_F32 && p.m % TILE_ROWS == 0 && !p.gated && !p.normed &&
               !job.y.bias.data && !job.y.residual.data;
    LaunchShape shape = {
        dim3(job.cut.blocks),
        dim3(job.cut.group_tokens > NARROW_TOKENS ? WIDE_THREADS : block_threads()),
        size_t(job.cut.shared_bytes)};
    shape.dependent = true;
    return launch_kernel(kernel_for(p, job.cut), shape, stream, error, job);
}

Packed take_packed(Workspace &workspace, const Product &p, int rows) {
    const int64_t slab_stride = int64_t{rows} * SLAB_ROW_BYTES;
    return {workspace.take<char>(p.padded_k() / SLAB_VALUES * slab_stride),
            slab_stride,
            p.format(),
            int(p.padded_k() / OCTET),
            p.normed ? workspace.take<float>(rows) : nullptr,
            !p.in_bf16()};
}

void take_partials(Workspace &workspace, Job &job) {
    const uint64_t warps = job.cut.splits ? job.cut.blocks * MATH_WARPS : 0;
    job.partials = workspace.take<float4>(2 * warps * job.cut.group_tokens * TILE_ROWS / 4);
    job.arrivals = workspace.take<int>(warps);
}

} // namespace gemv::many
