// The GEMV kernel: out = alpha * W x + bias for 1 to 16 tokens, in one pass over W.
//
//             |<------ step ------>|<------ step ------>|
//              chunk chunk ... chunk
//           / +-----+-----+---+----+--------------------+
//          |  | w0  | w1  |   | w7 |         3          |  strip
//    panel |  +-----+-----+---+----+--------------------+
//          |  |         2          |         4          |  strip
//           \ +--------------------+--------------------+
//
//   chunk   128 bytes of a row of weights: 256 NVFP4 values, or 64 of 16 bits.
//   block   takes an equal run of the strips of all L matrices, a panel at a time. One strip of one
//           step fills a slot of the weights' ring; one step of x fills a slot of the other ring.
//   warp    8 do the arithmetic, each on 16 rows of one chunk of every slot. Where K is short, a
//           step has fewer chunks (`parts`) and a strip more rows. A warp keeps its chunk of x in
//           registers while the panel's strips go by. Two more warps fill each ring.
//   lane    4 g + t holds quarter t of the chunk, of rows g and g + 8 and of tokens g and g + 8.
//           Weights are the rows of mma.m16n8k16 and tokens its columns.
//
// A warp adds each chunk's product to its own sums in shared memory, and at the end of a panel the
// parts are added in order. That order follows from K and the weights' type alone, so a token's
// bits do not depend on N, M, L or its place among the tokens.
#ifndef DECODED_KERNELS_CUDA_GEMV_KERNEL_CUH
#define DECODED_KERNELS_CUDA_GEMV_KERNEL_CUH

#include "kernels/cuda/gemv/feed.cuh"
#include "kernels/cuda/gemv/formats.cuh"
#include "kernels/gpu/indices.cuh"

namespace gemv {

constexpr int EXPERTS_BARRIER = 1, SUMS_BARRIER = 2;

// ---- A block's work ----

// Walks over the block's panels. Every warp has its own.
class Panel {
  public:
    int l;

    DEVICE explicit Panel(const Params &p) : tiling(p.tiling) {
        const uint64_t first = uint64_t(blockIdx.x) * tiling.block_strips;
        first_l = l = first / uint32_t(tiling.strips);
        strip = first - uint64_t(l) * tiling.strips;
        left = min(uint64_t(tiling.block_strips), uint64_t(p.l) * tiling.strips - first);
    }

    DEVICE bool done() const { return left == 0; }
    DEVICE int first_row() const { return strip * tiling.strip_rows; }
    DEVICE int strips() const { return min(min(tiling.panel_strips, left), tiling.strips - strip); }

    // Negative if the panel's outputs are zeros.
    DEVICE int expert(const Params &p, const Control &control) const {
        return p.expert_ids.data ? control.experts[l - first_l] : l;
    }

    // Whether the block reaches matrix l + ahead.
    DEVICE bool reaches(int ahead) const { return int64_t(ahead) * tiling.strips - strip < left; }

    DEVICE void advance() {
        const int count = strips();
        left -= count;
        strip += count;
        if (strip < tiling.strips) return;
        strip = 0;
        l++;
    }

  private:
    const Tiling &tiling;
    int first_l, strip, left;
};

// The block reads each id once, so its warps agree on it even if the caller changes it meanwhile.
DEVICE void check_experts(const Params &p, const Panel &panel, Control &control) {
    if (panel.reaches(threadIdx.x)) {
        const int l = panel.l + threadIdx.x;
        const int expert = reinterpret_cast<const volatile int *>(p.expert_ids.data)[l];
        if (expert >= p.experts) report_bad_index(p.fault, GEMV_EXPERT_IDS, l, expert);
        control.experts[threadIdx.x] = expert < p.experts ? expert : -1;
    }
    named_barrier_sync(EXPERTS_BARRIER, BLOCK_THREADS);
}

// Returns once the block may read tensors.
DEVICE void begin_block(const Params &p, const Panel &panel, Control &control) {
    wait_for_previous_grid();
    if (p.expert_ids.data) check_experts(p, panel, control);
}

// ---- The feeding warps ----

// Every block will read all of the plane, so each brings a few of its lines to the L2 at once.
DEVICE void prefetch_shared_rows(const Plane &plane) {
    const uint32_t line = threadIdx.x % WARP_SIZE * gridDim.x + blockIdx.x;
    const uint32_t row = line % plane.rows, byte = line / plane.rows * LINE_BYTES;
    if (byte < plane.row_bytes) prefetch_l2(plane.data + row * plane.row_stride + byte);
}

DEVICE void feed_ring(const Params &p, Side side, int warp, Control &control, uint32_t shared) {
    const Feed &feed = p.feeds[side];
    const uint64_t policy = side == WEIGHTS ? evict_first_policy() : evict_normal_policy();
    Ring ring(feed.ring, control.barriers[side], shared);
    Panel panel(p);
    begin_block(p, panel, control);
    if (side == ACTIVATIONS && warp > 0 && p.l == 1) prefetch_shared_rows(feed.values);
    if (warp > 0 && !feed.gathered) return;

    for (; !panel.done(); panel.advance()) {
        const int expert = panel.expert(p, control);
        if (expert < 0) continue;
        const int matrix = side == WEIGHTS ? expert : panel.l;
        const int first_row = side == WEIGHTS ? panel.first_row() : 0;
        const int strips = side == WEIGHTS ? panel.strips() : 1;
#pragma unroll 1
        for (int step = 0; step < p.tiling.steps; step++)
#pragma unroll 1
            for (int strip = 0; strip < strips; strip++) {
                const Corner corner = {matrix, first_row + strip * p.tiling.strip_rows, step};
                fill_slot(feed, p.maps[side], corner, ring, warp, policy);
            }
    }
    if (feed.gathered) wait_for_async_copies();
}

// ---- The sums ----

// A panel's sums are [tile of 16 rows][part][pair of tokens][8] cells. A cell is one lane's
// accumulator: rows g and g + 8 of both tokens. The 8 are permuted against bank conflicts.
struct Sums {
    float4 *cells;
    int parts, pairs;

    DEVICE Sums(const Params &p, char *shared)
        : cells(reinterpret_cast<float4 *>(shared + p.tiling.sums_at)), parts(p.tiling.parts),
          pairs((p.n + 1) / 2) {}

    DEVICE int part_cells() const { return pairs * 8; }

    DEVICE float4 *cell(int tile, int part, int pair, int g) const {
        return cells + (tile * parts + part) * part_cells() + pair * 8 + (g ^ pair % 4 * 2);
    }

    DEVICE float2 total(int row, int pair, int live_parts) const {
        const float2 *first =
            reinterpret_cast<const float2 *>(cell(row / TILE_ROWS, 0, pair, row % 8)) + row / 8 % 2;
        float2 sum = {};
#pragma unroll
        for (int part = 0; part < MATH_WARPS; part++) {
            const float2 term = part < live_parts ? first[part * part_cells() * 2] : float2{};
            sum.x += term.x;
            sum.y += term.y;
        }
        return sum;
    }
};

// ---- The arithmetic warps ----

template <class W, class X, int OCTETS> class Multiplier {
    static_assert(W::CHUNK == X::CHUNK && std::is_same_v<typename W::Half, typename X::Half>);
    static constexpr int PAIRS = W::PAIRS;

  public:
    DEVICE Multiplier(const Params &p, Control &control, char *shared, int warp)
        : p(p), w_ring(p.feeds[WEIGHTS].ring, control.barriers[WEIGHTS], shared_address(shared)),
          x_ring(p.feeds[ACTIVATIONS].ring, control.barriers[ACTIVATIONS], shared_address(shared)),
          part(warp & (p.tiling.parts - 1)) {
        const int tile = warp >> (__ffs(p.tiling.parts) - 1);
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int half = 0; half < 2; half++)
            w_places[half] = W::place(p.feeds[WEIGHTS], part, tile * TILE_ROWS + 8 * half + g, t);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            x_places[octet] =
                X::place(p.feeds[ACTIVATIONS], part, min(octet * OCTET + g, p.n - 1), t);
        const Sums sums(p, shared);
        first_cell = sums.cell(tile, part, t, g);
        strip_cells = MATH_WARPS * sums.part_cells();
        tokens_from_mine = p.n - 2 * t;
    }

    DEVICE void multiply_panel(int strips) {
#pragma unroll 1
        for (int step = 0; step < p.tiling.steps; step++) {
            if (step * p.tiling.parts + part >= p.tiling.chunks) {
                skip_step(strips);
                continue;
            }
            uint32_t x[OCTETS][PAIRS];
            take_x(x);
#pragma unroll 1
            for (int strip = 0; strip < strips; strip++) {
                w_ring.wait_until_full();
                multiply_strip(x, first_cell + strip * strip_cells, step == 0);
            }
        }
    }

  private:
    // The last step may have no chunk for this warp.
    DEVICE void skip_step(int strips) {
        x_ring.wait_until_full();
        x_ring.release();
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++) {
            w_ring.wait_until_full();
            w_ring.release();
        }
    }

    DEVICE void take_x(uint32_t (&x)[OCTETS][PAIRS]) {
        typename X::Raw raw[OCTETS];
        x_ring.wait_until_full();
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            raw[octet] = X::load(x_ring.address(), x_places[octet]);
        fence_async_proxy();
        x_ring.release();
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) X::widen(raw[octet], x[octet]);
    }

    DEVICE void multiply_strip(const uint32_t (&x)[OCTETS][PAIRS], float4 *cell, bool first) {
        const typename W::Raw raw_upper = W::load(w_ring.address(), w_places[0]);
        const typename W::Raw raw_lower = W::load(w_ring.address(), w_places[1]);
        float4 sums[OCTETS] = {};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++)
            if (!first && octet * OCTET < tokens_from_mine) sums[octet] = cell[octet * WARP_SIZE];

        uint32_t upper[PAIRS], lower[PAIRS];
        W::widen(raw_upper, upper);
        W::widen(raw_lower, lower);
        // Two chains hide the latency of mma. It truncates, so no chain outlives a chunk.
        float chains[OCTETS][2][4] = {};
#pragma unroll
        for (int i = 0; i < PAIRS; i += 2)
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++)
                mma_16x8x16<typename W::Half>(chains[octet][i / 2 % 2],
                                              {upper[i], lower[i], upper[i + 1], lower[i + 1]},
                                              x[octet][i], x[octet][i + 1]);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const float(&even)[4] = chains[octet][0], (&odd)[4] = chains[octet][1];
            const float4 sum = {sums[octet].x + even[0] + odd[0], sums[octet].y + even[1] + odd[1],
                                sums[octet].z + even[2] + odd[2], sums[octet].w + even[3] + odd[3]};
            if (octet * OCTET < tokens_from_mine) cell[octet * WARP_SIZE] = sum;
        }
        w_ring.release();
    }

    const Params &p;
    Ring w_ring, x_ring;
    int part;
    typename W::Place w_places[2];
    typename X::Place x_places[OCTETS];
    float4 *first_cell;
    int strip_cells, tokens_from_mine;
};

// At the end of a panel a thread finishes one of its rows, for every few pairs of tokens.
class Finisher {
  public:
    DEVICE Finisher(const Params &p, char *shared) : p(p), sums(p, shared) {
        const int shift = 32 - __clz(p.tiling.panel_strips * p.tiling.strip_rows - 1);
        row = threadIdx.x & ((1 << shift) - 1);
        first_pair = threadIdx.x >> shift;
        pair_step = MATH_THREADS >> shift;
    }

    // Starts the loads of alpha and bias, which have the whole panel to arrive.
    DEVICE void begin_panel(const Panel &panel, int expert) {
        const int64_t m = int64_t(panel.first_row()) + row;
        const bool mine = row < panel.strips() * p.tiling.strip_rows && m < p.m;
        out = mine ? p.out.data + panel.l * p.out.stride[0] + m * (p.out.dtype == DCD_F32 ? 4 : 2)
                   : nullptr;
        alpha = 1;
        bias_bits = 0;
        if (!mine || expert < 0) return;
        if (p.alpha.data) alpha = *entry<float>(p.alpha, expert, m);
        if (p.bias.dtype == DCD_F32)
            bias_bits = *entry<uint32_t>(p.bias, expert, m);
        else if (p.bias.data)
            bias_bits = *entry<uint16_t>(p.bias, expert, m);
    }

    // With no live parts, the outputs are zeros.
    DEVICE void finish_panel(int live_parts, float gain) const {
        if (!out) return;
        const float bias = p.bias.dtype == DCD_F32   ? __uint_as_float(bias_bits)
                           : p.bias.dtype == DCD_F16 ? unpack_pair<__half>(bias_bits).x
                                                     : unpack_pair<__nv_bfloat16>(bias_bits).x;
#pragma unroll 1
        for (int pair = first_pair; pair < sums.pairs; pair += 2 * pair_step) {
            // Two at a time, so that their loads overlap.
            const float2 both[2] = {
                sums.total(row, pair, live_parts),
                sums.total(row, min(pair + pair_step, sums.pairs - 1), live_parts)};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int token = 2 * (pair + i * pair_step);
                if (token < p.n) store(token, fmaf(both[i].x * gain, alpha, bias));
                if (token + 1 < p.n) store(token + 1, fmaf(both[i].y * gain, alpha, bias));
            }
        }
    }

  private:
    template <class T> static DEVICE const T *entry(const operand &tensor, int expert, int64_t m) {
        return reinterpret_cast<const T *>(tensor.data + expert * tensor.stride[0] +
                                           m * tensor.stride[1]);
    }

    DEVICE void store(int token, float value) const {
        char *to = out + token * p.out.stride[1];
        if (p.out.dtype == DCD_F32)
            *reinterpret_cast<float *>(to) = value;
        else
            *reinterpret_cast<uint16_t *>(to) = p.out.dtype == DCD_F16
                                                    ? pack_pair<__half>(value, 0)
                                                    : pack_pair<__nv_bfloat16>(value, 0);
    }

    const Params &p;
    Sums sums;
    int row, first_pair, pair_step;
    char *out;
    float alpha;
    uint32_t bias_bits;
};

template <class W, class X, int OCTETS>
DEVICE void multiply_block(const Params &p, int warp, Control &control, char *shared) {
    Multiplier<W, X, OCTETS> multiplier(p, control, shared, warp);
    Finisher finisher(p, shared);
    Panel panel(p);
    begin_block(p, panel, control);

    for (;;) {
        const int expert = panel.expert(p, control);
        finisher.begin_panel(panel, expert);
        if (expert >= 0) multiplier.multiply_panel(panel.strips());
        named_barrier_sync(SUMS_BARRIER, MATH_THREADS);
        finisher.finish_panel(expert < 0 ? 0 : min(p.tiling.parts, p.tiling.chunks),
                              W::GAIN * X::GAIN);
        panel.advance();
        if (panel.done()) return;
        named_barrier_sync(SUMS_BARRIER, MATH_THREADS);
    }
}

// ---- The kernel ----

DEVICE void prepare_ring(const Params &p, Side side, Control &control) {
    const Feed &feed = p.feeds[side];
    if (feed.values.route == Route::TENSOR_MAP) prefetch_tensor_map(&p.maps[side].values);
    if (feed.scales.route == Route::TENSOR_MAP) prefetch_tensor_map(&p.maps[side].scales);
#pragma unroll
    for (int slot = 0; slot < MAX_SLOTS; slot++) {
        control.barriers[side].full[slot].init(arrivals_to_fill(feed));
        control.barriers[side].empty[slot].init(MATH_WARPS);
    }
    fence_mbarrier_init();
}

// W and X are formats. OCTETS is N / 8, rounded up.
template <class W, class X, int OCTETS>
__global__ void __launch_bounds__(BLOCK_THREADS, 1) kernel(const __grid_constant__ Params p) {
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared + p.tiling.control_at);
    // The shuffle tells the compiler that the branches below do not split a warp.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_SIZE, 0);
    const Side side = warp < MATH_WARPS + FEED_WARPS ? WEIGHTS : ACTIVATIONS;

    start_next_grid();
    if (warp >= MATH_WARPS && warp % FEED_WARPS == 0 && elect_one()) prepare_ring(p, side, control);
    __syncthreads();
    if (warp < MATH_WARPS)
        multiply_block<W, X, OCTETS>(p, warp, control, shared);
    else
        feed_ring(p, side, warp % FEED_WARPS, control, shared_address(shared));
}

} // namespace gemv

#endif
