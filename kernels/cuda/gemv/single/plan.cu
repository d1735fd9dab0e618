// Shares out the SMs among a grid's jobs, and a block's shared memory among its parts.
#include "kernels/cuda/gemv/single/kernel.cuh"
#include "kernels/cuda/gemv/single/plan.cuh"

#include <algorithm>

namespace gemv::single {
namespace {

using Kernel = void (*)(Launch);

// Of a block. With more, the tiles of few.cuh are shared out evenly enough, and it is the faster.
constexpr int MOST_TERMS = 4096, MOST_PAIRS = THREADS / SUM_LANES;

template <Format FORMAT> Kernel kernel_of(Start start) {
    return start == Start::LATE     ? multiply_single<FORMAT, false, Start::LATE>
           : start == Start::EARLY  ? multiply_single<FORMAT, false, Start::EARLY>
           : start == Start::SUMMED ? multiply_single<FORMAT, false, Start::SUMMED>
                                    : multiply_single<FORMAT, false, Start::ROUTED>;
}

Kernel kernel_for(Format format, dcd_dtype x, Start start) {
    if (x == DCD_E2M1)
        return start == Start::EARLY ? multiply_single<Format::NVFP4, true, Start::EARLY>
                                     : multiply_single<Format::NVFP4, true, Start::LATE>;
    if (x != DCD_BF16 || format == Format::F16) return nullptr;
    return format == Format::BF16    ? kernel_of<Format::BF16>(start)
           : format == Format::NVFP4 ? kernel_of<Format::NVFP4>(start)
           : format == Format::E4M3  ? kernel_of<Format::E4M3>(start)
                                     : kernel_of<Format::E4M3_BLOCKS>(start);
}

bool can_be_read(const Job &job) {
    const auto is_dense = [&](const operand &tensor, int64_t chunk_bytes) {
        return is_aligned(tensor) && tensor.stride[1] == job.chunks.value * chunk_bytes;
    };
    return job.terms.value && is_dense(job.w, LINE_BYTES) &&
           (job.format != Format::NVFP4 || is_dense(job.w_scale, PIECE_BYTES)) &&
           is_aligned(job.x) && (!job.norm.dtype || job.norm.in_pairs) && !job.y.bias.data &&
           (!job.y.residual.data || job.y.residual.dtype == DCD_BF16);
}

int64_t terms_of(const Job &job) {
    return int64_t{job.matrices.value} * job.pairs * job.terms.value;
}
int most_pairs(const Job &job) { return job.narrow.pairs + (job.narrow.extra > 0); }
int most_cells(const Job &job) {
    return job.terms.value / job.chunks.value * job.matrix_cells.value;
}

// False if too many of the blocks would wait for the others, or have too much.
bool share_out(Job &job, int blocks) {
    const int matrices = job.matrices.value, sharers = blocks / matrices;
    if (4 * sharers * matrices < 3 * blocks || sharers <= 0) return false;
    job.blocks = blocks;
    job.wide_matrices = blocks % matrices;
    job.wide = {job.pairs / (sharers + 1), job.pairs % (sharers + 1)};
    job.narrow = {job.pairs / sharers, job.pairs % sharers};
    if (most_pairs(job) > MOST_PAIRS || most_pairs(job) * job.terms.value > MOST_TERMS)
        return false;
    job.matrix_cells = Divisor(divide_up<int>(most_pairs(job) * job.chunks.value, CELL_TERMS));
    // Warps that widen for long are better off not waiting for each other.
    const bool apart = job.format == Format::NVFP4 && most_cells(job) > 4 * WARPS;
    job.team_shift = apart
                         ? 0
                         : __builtin_ctz((job.start == Start::SUMMED ? job.matrix_cells.value : 0) |
                                         1 << MOST_TEAM_SHIFT);
    return true;
}

Layout lay_out(const Job &job, int stages) {
    Layout layout = {};
    const auto take = [&](int bytes) {
        const int start = layout.bytes;
        layout.bytes += round_up(bytes, 2 * LINE_BYTES);
        return start;
    };
    take(sizeof(Control));
    layout.factors_at = take(divide_up(job.octets, WARP_SIZE) * sizeof(float));
    layout.x_at = take(job.octets * PIECE_BYTES);
    layout.products_at = take(most_cells(job) * CELL_TERMS * sizeof(float2));
    layout.route_at = take(job.start == Start::ROUTED ? sizeof(route::Shared) : 0);
    layout.ring_lines = std::min(most_cells(job), stages * WARPS) * CELL_TERMS;
    layout.ring_at = take(2 * layout.ring_lines * LINE_BYTES);
    layout.scales_at = take(job.format == Format::NVFP4 ? 2 * layout.ring_lines * PIECE_BYTES : 0);
    layout.stages = stages;
    return layout;
}

// Within half of the SM if it can be, where the kernels before and after may run beside it.
Layout best_layout(const Card &card, const Job &job) {
    const int modest = overlaps_launches() ? half_of_shared(&card) - BOX_ALIGN : card.shared_bytes;
    for (const int budget : {modest, card.shared_bytes})
        for (const int stages : {MOST_STAGES, 2})
            if (const Layout layout = lay_out(job, stages); layout.bytes <= budget) return layout;
    return {};
}

// Whether half of a block's threads have no work.
bool is_light(const Job &job) {
    return most_cells(job) <= WARPS / 2 && job.octets <= THREADS / 2 &&
           most_pairs(job) * SUM_LANES <= THREADS / 2;
}

} // namespace

dcd_code plan(const device_info *device, const Product &p, Card *card, dcd_error *error) {
    *card = {};
    if (p.n != 1 || !kernel_for(p.format(), p.x_dtype, Start::LATE)) return DCD_OK;
    *card = {device->processors, device->shared_bytes};
    for (const Start start : {Start::LATE, Start::EARLY, Start::SUMMED, Start::ROUTED})
        TRY(prepare_kernel(kernel_for(p.format(), p.x_dtype, start), device, error));
    return DCD_OK;
}

Job describe(const Product &p, const operand &w, const operand &w_scale, Start start) {
    const bool summed = start == Start::SUMMED;
    Job job = {w, w_scale};
    const int64_t terms = int64_t{p.chunks()} * (summed ? p.l : 1);
    if (p.padded_k() != p.k || terms > MOST_TERMS || (summed && p.l > WARP_SIZE)) return job;
    job.format = p.format();
    job.scale_shift = p.scale_shift();
    job.pairs = p.m - p.m / 2;
    job.lower = p.m / 2;
    job.octets = int(terms) * chunk_values(job.format) / OCTET;
    job.chunks = Divisor(p.chunks());
    job.terms = Divisor(terms);
    job.matrices = Divisor(summed ? 1 : p.l);
    job.lower_lines = job.lower * job.chunks.value;
    job.step_chunks = WARPS * CELL_TERMS % p.chunks();
    job.start = start;
    return job;
}

bool cut(const Card &card, Grid &grid) {
    Job &job = grid.launch.job, &beside = grid.launch.beside;

    if (!card.processors || !can_be_read(job)) return false;
    job.parts = card.parts;
    if (beside.w.data) {
        const int64_t blocks =
            divide_up(terms_of(beside) * card.processors, terms_of(job) + terms_of(beside));
        if (beside.format != Format::BF16 ||
            !has_room_beside(job.format, job.x.dtype == DCD_E2M1) || job.start != Start::EARLY ||
            beside.start != Start::EARLY || !share_out(beside, int(blocks)))
            return false;
        beside.layout = best_layout(card, beside);
        if (!beside.layout.bytes) return false;
    }
    if (!share_out(job, card.processors - beside.blocks)) return false;
    job.layout = best_layout(card, job);
    grid.bytes = std::max(job.layout.bytes, beside.layout.bytes);
    grid.threads =
        is_light(job) && job.start != Start::ROUTED && !beside.blocks ? THREADS / 2 : THREADS;
    return job.layout.bytes;
}

dcd_code launch(const Card &card, const Grid &grid, backend_stream *stream, dcd_error *error) {
    const Job &job = grid.launch.job;
    const int least = grid.leads && !grid.is_light() ? half_of_shared(&card) + BOX_ALIGN : 0;
    LaunchShape shape = {dim3(card.processors), dim3(grid.threads),
                         size_t(std::max(grid.bytes, least))};
    shape.dependent = true;
    return launch_kernel(kernel_for(job.format, job.x.dtype, job.start), shape, stream, error,
                         grid.launch);
}

} // namespace gemv::single
