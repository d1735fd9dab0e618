// Cuts a product of many tokens up for many.cuh, by a rough model of its time in clock cycles.
#include "kernels/cuda/gemv/products.cuh"

#include <algorithm>

namespace gemv::many {
namespace {

using Kernel = void (*)(Job);

constexpr int LEAST_WIDE_TOKENS = 2 * NARROW_TOKENS;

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

LaunchShape shape_of(const Cut &cut) {
    return {dim3(cut.blocks),
            dim3(cut.group_tokens > NARROW_TOKENS ? WIDE_THREADS : block_threads()),
            size_t(cut.shared_bytes), unsigned(cut.cluster), true};
}

// The last round's tasks are halved while it has blocks for them.
int tail_shift(const Cut &cut, int64_t tasks) {
    const int last = tasks % cut.blocks;
    int shift = 0;
    while (cut.sharing == Sharing::TURNS && last && last << (shift + 1) <= cut.blocks &&
           cut.group_tokens >> shift > LEAST_WIDE_TOKENS)
        shift++;
    return shift;
}

// See Walk::all_chunks.
bool may_split(int64_t tasks, int chunks, int blocks) {
    return tasks * chunks < UINT32_MAX / (blocks + 1);
}

bool may_map_tokens(const Product &p, const Cut &cut) {
    return cuda_chip.bulk_copies && has_own_order(p.format()) && !p.normed && !cut.counters();
}

// Of one chunk of a piece. With few tokens, a warp's own instructions leave the tensor cores idle.
double chunk_cycles(const device_info *device, const Product &p, const Cut &cut, int width) {
    constexpr double LINE = 2.4; // to copy one
    const int slabs = chunk_values(p.format()) / SLAB_VALUES;
    const double multiplying =
        slabs * std::max(4.0 * width + 70, 2.9 * width + 260) * (cuda_chip.wgmma ? 1 : 2);
    const double loading = LINE * (MATH_WARPS * TILE_ROWS + slabs * std::min(p.n, width));
    return cut.blocks > device->processors ? std::max(1.4 * multiplying, 2 * loading)
                                           : std::max(multiplying, loading);
}

double cycles(const device_info *device, const Product &p, const Cut &cut) {
    constexpr double DRAM_BYTES = 1900; // a cycle
    const int tokens = std::min(p.n, cut.group_tokens), takers = cut.blocks / cut.cluster;
    const int64_t tasks = tasks_of(p, cut.group_tokens), rounds = divide_up<int64_t>(tasks, takers);
    const double task_bytes = double(p.l) * p.tiles() * p.chunks() * TILE_ROWS * LINE_BYTES / tasks;
    const auto multiplying = [&](int64_t chunks, int width, int64_t of_tasks) {
        const double own = chunks * chunk_cycles(device, p, cut, width),
                     memory = of_tasks * task_bytes / DRAM_BYTES;
        return std::max(own, memory) + std::min(own, memory) / 16;
    };
    const double starting = (may_map_tokens(p, cut) ? 0 : 3000) + (cut.cluster > 1 ? 400 : 0);
    if (cut.sharing == Sharing::RUNS) {
        const double partials =
            1 + divide_up<int64_t>(cut.blocks, tasks) + 2 * (cut.blocks % tasks != 0);
        // The widest sums leave no registers for many loads in flight.
        const double partial = 25 * tokens * std::max(1.0, tokens / 128.0);
        return starting +
               multiplying(divide_up<int64_t>(tasks * p.chunks(), cut.blocks), cut.group_tokens,
                           tasks) +
               rounds * (1400 + 24.0 * tokens) + 1000 + partials * partial;
    }
    if (cut.sharing == Sharing::CLUSTERS)
        return starting + multiplying(divide_up(p.chunks(), cut.cluster), cut.group_tokens, tasks) +
               1500 + 200 * cut.cluster + tokens * (40 - 32.0 / cut.cluster);
    const int64_t early_tasks = (rounds - 1) * takers;
    return starting + multiplying((rounds - 1) * p.chunks(), cut.group_tokens, early_tasks) +
           multiplying(p.chunks(), cut.group_tokens >> tail_shift(cut, tasks),
                       tasks - early_tasks) +
           rounds * (600 + 10.0 * tokens);
}

// Shared memory holds Control, the tokens' ring, the weights' ring and the turns.
void share_memory(const device_info *device, const Product &p, Cut *cut) {
    const int w_slot = weight_slot(p).bytes;
    const int x_slot = 2 * cut->group_tokens * batch_values(p.format(), cut->group_tokens);
    const int x_slots_of_chunk = 2 * cut->group_tokens * chunk_values(p.format()) / x_slot;
    const int budget = cut->blocks > device->processors
                           ? half_of_shared(device)
                           : device->shared_bytes - (cuda_chip.wgmma ? 2048 : 0);
    int left = budget - int(sizeof(Control)) - TURNS_BYTES;
    const bool stretches = cuda_chip.wgmma && cut->group_tokens > NARROW_TOKENS;
    const int w_step = stretch_of(p.format(), stretches),
              x_step = stretches ? w_step * x_slots_of_chunk : 1;
    int w_slots = 0, x_slots = 0;
    const auto grow = [&](int &slots, int wanted, int step, int bytes) {
        for (; slots < wanted && left >= step * bytes; slots += step) left -= step * bytes;
    };
    // The rings grow in turn. Weights come from further away, so theirs reaches further ahead.
    grow(x_slots, 2, x_step, x_slot), grow(w_slots, 3, w_step, w_slot);
    grow(x_slots, 4, x_step, x_slot), grow(w_slots, 4, w_step, w_slot);
    grow(x_slots, std::min(2 * x_slots_of_chunk, MAX_SLOTS), x_step, x_slot);
    grow(w_slots, 6, w_step, w_slot), grow(x_slots, stretches ? MAX_SLOTS : 5, x_step, x_slot);
    cut->x_ring = {sizeof(Control), x_slots, x_slot};
    cut->w_ring = {cut->x_ring.at + x_slots * x_slot, w_slots, w_slot};
    cut->turn_at = cut->w_ring.at + w_slots * w_slot;
    cut->shared_bytes = cut->turn_at + TURNS_BYTES;
}

void consider_cuts(const device_info *device, const Product &p, int tokens, Cut &best) {
    constexpr int MOST_CLUSTER = 8;
    const int64_t tasks = tasks_of(p, tokens), groups = divide_up(p.n, tokens);
    const int most = most_blocks(device, p, tokens);
    const auto consider = [&](Sharing sharing, int cluster, int64_t takers) {
        takers = std::min<int64_t>(takers, most / cluster);
        Cut cut = {tokens, int(cluster * takers), sharing, cluster};
        if (sharing == Sharing::RUNS && !may_split(tasks, p.chunks(), cut.blocks)) return;
        if (best.blocks && cycles(device, p, cut) >= cycles(device, p, best)) return;
        share_memory(device, p, &cut);
        if (cluster == 1 || most_clusters(kernel_for(p, cut), shape_of(cut)) >= takers) best = cut;
    };
    consider(Sharing::TURNS, 1, tasks);
    for (int sharers = 2; sharers <= p.chunks() && sharers * tasks <= most; sharers++) {
        if (cuda_chip.wgmma && sharers <= MOST_CLUSTER && sharers * tasks <= device->processors)
            consider(Sharing::CLUSTERS, sharers, tasks);
        consider(Sharing::RUNS, 1, sharers * tasks);
    }
    // With as many blocks for each group, they read the same weights at the same time.
    const int64_t even = most - (groups <= 16 ? most % groups : 0);
    consider(Sharing::RUNS, 1, std::min(even, tasks * p.chunks()));
}

dcd_code prepare(const device_info *device, const Product &p, const Cut &cut, dcd_error *error) {
    TRY(prepare_feeds(error));
    return prepare_kernel(kernel_for(p, cut), device, error);
}

} // namespace

dcd_code plan(const device_info *device, const Product &p, Cut *best, dcd_error *error) {
    *best = {};
    for (int tokens = NARROW_TOKENS; tokens <= widest_group(p.format(), cuda_chip.wgmma);
         tokens *= 2) {
        TRY(prepare(device, p, {tokens}, error));
        consider_cuts(device, p, tokens, *best);
        if (tokens >= p.n) break;
    }
    return DCD_OK;
}

dcd_code plan_groups(const device_info *device, const Product &p, Cut *cut, dcd_error *error) {
    *cut = {NARROW_TOKENS};
    while (cut->group_tokens < std::min(3 * p.n / 2, widest_group(p.format(), cuda_chip.wgmma)))
        cut->group_tokens *= 2;
    cut->blocks = most_blocks(device, p, cut->group_tokens);
    const int64_t tasks = tasks_of(p, cut->group_tokens);
    cut->cluster = 1;
    if (tasks < 3 * cut->blocks && p.chunks() >= 4 && may_split(4 * tasks, p.chunks(), cut->blocks))
        cut->sharing = Sharing::RUNS;
    share_memory(device, p, cut);
    return prepare(device, p, *cut, error);
}

dcd_code launch(const Product &p, Job job, backend_stream *stream, dcd_error *error) {
    const Cut &cut = job.cut;
    job.chunks = p.chunks();
    job.tiles = p.tiles();
    job.bands = divide_up(job.tiles, MATH_WARPS);
    job.groups_of_l = divide_up(job.n, cut.group_tokens);
    const uint32_t tasks = uint32_t(job.l) * job.groups_of_l * job.bands;
    job.tail_shift = tail_shift(cut, tasks);
    job.tail = job.tail_shift ? tasks - tasks % cut.blocks : UINT32_MAX;
    job.once = job.groups_of_l <= 1 && !job.tail_shift;
    if (!job.w.gathered)
        job.w_maps = map_rows(job.w.values, MATH_WARPS * job.y.tile_columns(),
                              job.once && p.format() < Format::E4M3);
    job.w.gathered = !job.w_maps.box_rows;
    job.aligned = is_aligned(job.y.out) && is_aligned(job.y.residual);
    job.lean = job.aligned && !cut.counters() && !job.y.arranged && suits_lean_outlet(job.y);
    job.bare = job.y.out.dtype == DCD_F32 && p.m % TILE_ROWS == 0 && !p.gated && !p.normed &&
               !job.y.bias.data && !job.y.residual.data;
    return launch_kernel(kernel_for(p, cut), shape_of(cut), stream, error, job);
}

bool map_tokens(const Product &p, const operand &x, Job &job) {
    const Cut &cut = job.cut;
    if (!may_map_tokens(p, cut) || job.matrices || !is_aligned(x)) return false;
    const int rows = std::min(cut.group_tokens, LEAST_WIDE_TOKENS);
    const Plane plane = {x.data, x.stride[0], x.stride[1], 2u * p.k, 0, job.n};
    job.x_maps = map_rows(plane, rows);
    return job.x_maps.box_rows;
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
    const uint64_t warps = job.cut.counters();
    job.partials = workspace.take<float4>(2 * warps * job.cut.group_tokens * TILE_ROWS / 4);
    job.arrivals = workspace.take<int>(warps);
}

} // namespace gemv::many
