// A warp's cells: how they reach shared memory, and their products. Quad g has term g of each.
//
// The rows of mma's A are thus 8 different terms, and the columns of its B are their 8 chunks of x.
// The products are on the diagonal.
//
// An SM starts a copy only every 25 cycles. So neighbouring warps form a team, whose leader copies
// their neighbouring cells as one run.
#ifndef DECODED_KERNELS_CUDA_GEMV_SINGLE_CELLS_CUH
#define DECODED_KERNELS_CUDA_GEMV_SINGLE_CELLS_CUH

#include "kernels/cuda/gemv/single/token.cuh"
#include "kernels/cuda/parts/copies.cuh"

namespace gemv::single {

// A cell of bf16 weights, whose two pieces the lane may have loaded the other way round.
struct TurnedQuarter : Quarter<__nv_bfloat16, Format::BF16> {
    bool turned;

    DEVICE void widen(int octet, int term, uint32_t (&first)[4], uint32_t (&second)[4]) const {
        uint32_t other[2][4];
        Quarter::widen(octet, term, first, second);
        Quarter::widen(1 - octet, term, other[0], other[1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (turned) first[i] = other[0][i], second[i] = other[1][i];
    }
};

// With SUMMED false, the block has one matrix.
template <Format FORMAT, bool NVFP4_X, bool SUMMED> class Cells {
    using Both =
        Quarter<std::conditional_t<NVFP4_X || rescales(FORMAT), __half, __nv_bfloat16>, FORMAT>;
    using Octets = uint4[1][Both::OCTETS];
    static constexpr int X_BYTES = 4 * Both::OCTETS * PIECE_BYTES; // of a chunk
    static constexpr bool SCALED = FORMAT == Format::NVFP4;

  public:
    static constexpr float GAIN = Both::GAIN * (NVFP4_X ? NVFP4_GAIN : 1);

    // There must be a barrier before `multiply`.
    DEVICE Cells(const Job &job, const Share &share, char *shared, int warp)
        : job(job), shared(shared), warp(warp), first_line(share.first_pair * job.chunks.value),
          lines(share.pairs * job.chunks.value),
          cells(SUMMED ? job.picks.count * job.matrix_cells.value
                       : uint32_t(lines + CELL_TERMS - 1) / CELL_TERMS) {
        if (!leads()) return;
        if (threadIdx.x % WARP_SIZE < MOST_STAGES) full(threadIdx.x % WARP_SIZE).init(1 + SCALED);
        fence_mbarrier_init();
        __syncwarp();
    }

    // Lane i gives summed matrix i, or all lanes the one. A negative one is left out.
    DEVICE void aim(int of_lane) {
        matrices = SUMMED ? of_lane : lane_read(of_lane, 0);
        if (!SUMMED) own_matrix = source_of(matrices);
    }

    // Stages `first` to `end`. The copies of a whole ring cannot all be under way, so it may have
    // to wait. When `gentle` it always does, since more than a stage would slow the previous
    // kernel.
    DEVICE void fill(int first, int end, bool gentle = false) const {
        if (!leads()) return;
#pragma unroll 1
        for (int stage = first; stage < end && first_warp() + stage * WARPS < cells; stage++) {
            if (gentle && stage) full(stage - 1).wait(0);
            copy(first_warp() + stage * WARPS, stage);
        }
    }

    // Leaves each term's product, times what lay there if the terms are weighed.
    DEVICE void multiply() {
        const uint32_t g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4,
                       start = shared_address(shared);
        // Every other quad takes its two pieces the other way round, and so two quads meet in no
        // bank. Where the order within a term is free, x turns with them.
        const uint32_t turned = SCALED ? 0 : g % 2, x_turned = rescales(FORMAT) ? turned : 0;
        uint32_t own = threadIdx.x / 4, term = job.chunks.remainder(own);
        uint32_t line =
            start + job.layout.ring_at + own * LINE_BYTES + (2 * t + turned) * PIECE_BYTES;
        uint32_t scale = start + job.layout.scales_at + 4 * threadIdx.x;
        uint32_t x_start = start + job.layout.x_at + t * PIECE_BYTES + x_turned * LINE_BYTES;
        pin(line), pin(scale), pin(x_start);
        Octets x;
        float factor = 1;
#pragma unroll 1
        for (int number = warp, stage = 0, parity = 0; number < cells; number += WARPS) {
            const Cell cell = locate(number);
            if constexpr (SUMMED) {
                const uint32_t pair = job.chunks.quotient(cell.first + g);
                term = cell.first + g + (cell.pick - pair) * job.chunks.value;
                own = pair * job.terms.value + term;
            }
            if (!SCALED && (SUMMED || number == warp || job.step_chunks))
                load_x(x_start, term, x, factor);
            full(stage).wait(parity);
            const Both weights(load_row(line, scale, stage * STAGE_LINES),
                               load_row(line, scale, stage * STAGE_LINES + job.layout.ring_lines));
            const int next = number - warp + first_warp() + job.layout.stages * WARPS;
            if (!SCALED && next < cells) fence_async_proxy(), refill(next, stage);
            if (SCALED) load_x(x_start, term, x, factor);

            float4 all[1];
            if constexpr (FORMAT == Format::BF16)
                multiply_cell(TurnedQuarter{weights, turned != 0}, x, all);
            else
                multiply_cell(weights, x, all);
            const float2 sums = {(g % 2 ? all[0].y : all[0].x) * factor,
                                 (g % 2 ? all[0].w : all[0].z) * factor};
            float2 &product = *static_cast<float2 *>(
                __cvta_shared_to_generic(start + job.layout.products_at + own * sizeof(float2)));

            if (t == g / 2 && (!SUMMED || int(g) < cell.lines))
                product = is_weighed(FORMAT, SUMMED)
                              ? float2{sums.x * product.x, sums.y * product.y}
                              : sums;
            // The product depends on all the loads from the stage.
            if (SCALED && next < cells) refill(next, stage);
            if (++stage == job.layout.stages) stage = 0, parity ^= 1;
            if constexpr (!SUMMED) {
                own += STAGE_LINES, term += job.step_chunks;
                term = min(term, term - job.chunks.value);
            }
        }
    }

  private:
    struct Cell {
        int pick, matrix;
        int first, lines; // of the block's in that matrix, and how many there are from there on
    };

    struct Source {
        const char *values, *scales;
    };

    // Of the block's first line.
    DEVICE Source source_of(int matrix) const {
        return {job.w.data + matrix * job.w.stride[0] + uint32_t(first_line) * LINE_BYTES,
                job.w_scale.data + matrix * job.w_scale.stride[0] +
                    uint32_t(first_line) * PIECE_BYTES};
    }

    DEVICE Cell locate(int number) const {
        const int pick = SUMMED ? job.matrix_cells.quotient(number) : 0;
        const int first = (number - pick * job.matrix_cells.value) * CELL_TERMS;
        const int matrix = SUMMED ? lane_read(matrices, pick) : matrices;
        return {pick, matrix, first, matrix < 0 ? 0 : lines - first};
    }

    // A team never spans two matrices. Teams' leaders are on different schedulers.
    DEVICE int team_shift() const { return SUMMED || SCALED ? job.team_shift : MOST_TEAM_SHIFT; }
    DEVICE int team() const { return warp >> team_shift(); }
    DEVICE int first_warp() const { return team() << team_shift(); }
    DEVICE bool leads() const { return ((warp + warp / 4 + 1) & ((1 << team_shift()) - 1)) == 0; }
    DEVICE Mbarrier &full(int stage) const {
        return reinterpret_cast<Control *>(shared)->full[team()][stage];
    }

    // Of upper lines and of lower ones, `count` from `first` on. Each has BYTES.
    template <uint32_t BYTES>
    DEVICE void copy_both(const char *from, int ring_at, uint32_t to, int first, int count,
                          int stage) const {
        copy_short_runs<2, (CELL_TERMS << MOST_TEAM_SHIFT) * BYTES>(
            shared + ring_at + to * BYTES, job.layout.ring_lines * BYTES, from + first * BYTES,
            job.lower_lines * BYTES, count * BYTES, full(stage), evict_first_policy());
    }

    // The team's cells from that one on. If they have nothing, the stage keeps what it held.
    DEVICE void copy(int number, int stage) const {
        const Cell cell = locate(number);
        const Source source = SUMMED ? source_of(cell.matrix) : own_matrix;
        const uint32_t to = stage * STAGE_LINES + first_warp() * CELL_TERMS;
        const int count = min(cell.lines, CELL_TERMS << team_shift());
        if (count <= 0) {
            full(stage).arrive_if(threadIdx.x % WARP_SIZE <= SCALED);
        } else if (copies_runs()) {
            copy_both<LINE_BYTES>(source.values, job.layout.ring_at, to, cell.first, count, stage);
            if constexpr (SCALED)
                copy_both<PIECE_BYTES>(source.scales, job.layout.scales_at, to, cell.first, count,
                                       stage);
        }
        __syncwarp();
    }

    // By the whole team, whose loads from the stage have ended.
    DEVICE void refill(int number, int stage) const {
        if (team_shift())
            named_barrier_sync(1 + team(), WARP_SIZE << team_shift());
        else
            __syncwarp();
        if (leads()) copy(number, stage);
    }

    // The lane's part of the line that lies `lines` further on.
    static DEVICE typename Both::One load_row(uint32_t line, uint32_t scale, uint32_t lines) {
        return {lines * LINE_BYTES, {line, scale - lines * (LINE_BYTES - PIECE_BYTES)}};
    }

    DEVICE void load_x(uint32_t x_start, uint32_t term, Octets &x, float &factor) const {
        const uint32_t at = (x_start + term * X_BYTES) ^ swap_of_chunk(term);
#pragma unroll
        for (int i = 0; i < Both::OCTETS; i++)
            x[0][i] = load_shared_16(rescales(FORMAT)
                                         ? at ^ i * 4 * PIECE_BYTES
                                         : (at ^ i % 2 * 4 * PIECE_BYTES) + i / 2 * LINE_BYTES);
        if (rescales(FORMAT))
            factor = __uint_as_float(load_shared_4(shared_address(shared) + job.layout.factors_at +
                                                   term / 2 * sizeof(float)));
    }

    const Job &job;
    char *shared;
    int warp;
    int first_line, lines, cells; // of the block; a line is a term's upper half
    int matrices = -1;
    Source own_matrix = {};
};

} // namespace gemv::single

#endif
