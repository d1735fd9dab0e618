// The attention kernel for few query rows, on mma.m16n8k16 with 16 query rows as its rows. It
// serves every shape and format. docs/kernels/mla.md says why it has this shape.
//
// Warps 8 to 11 load (load.cuh). Warps 0 to 7 take each tile through three steps, with a
// barrier after each of the first two:
//
//   Scores    warp w: half w / 4 of the tokens, quarter w % 4 of the key, all 16 query rows. It
//             keeps its part of the queries in registers. The quarters' sums meet in shared memory.
//             The values are read now too, so that the stage is free at the first barrier.
//   Softmax   thread i: query row i / 16, a sixteenth of the tokens. It keeps the row's running
//             maximum and its own part of the sum. The weights go back to shared memory.
//   Values    warp w: output columns 64 w .. + 63 of all 16 query rows, summed in registers.
//
// formats.cuh says which bytes a thread holds.
#include "kernels/cuda/mla/kernels.h"
#include "kernels/cuda/mla/narrow/load.cuh"
#include "kernels/cuda/mla/narrow/mxfp4.cuh"
#include "kernels/cuda/mla/scores.cuh"
#include "kernels/gpu/attention/results.cuh"
#include "kernels/gpu/formats.cuh"

namespace mla {
namespace {

constexpr int THREADS = (COMPUTE_WARPS + LOAD_WARPS) * WARP_SIZE;
// 128 a thread at launch leave the merge kernel its registers.
constexpr int LAUNCH_REGISTERS = HAS_WGMMA ? 128 : 168, COMPUTE_REGISTERS = 160,
              LOAD_REGISTERS = 64;

DEVICE void sync_compute_warps() { named_barrier_sync(1, COMPUTE_THREADS); }

// ---- Queries ----

constexpr int QUERY_PAIRS = 2 * KEY_STEPS; // that a thread holds of one query row

// Turns bf16 pairs into f16 pairs whose largest value, among the four t, is just below 2^15, and
// gives the factor that undoes this. Exact but for values 2^28 times smaller than the largest.
DEVICE float fit_to_f16(uint32_t (&pairs)[QUERY_PAIRS]) {
    constexpr uint32_t MAGNITUDES = 0x7fff7fff;
    uint32_t top = 0;
#pragma unroll
    for (int i = 0; i < QUERY_PAIRS; i += 2)
        top = __vimax3_u16x2(top, pairs[i] & MAGNITUDES, pairs[i + 1] & MAGNITUDES);
    top = max(top >> 16, top & 0xffff);
    top = max(top, __shfl_xor_sync(ALL_LANES, top, 1));
    top = max(top, __shfl_xor_sync(ALL_LANES, top, 2));
    const int excess = max(static_cast<int>(top >> 7), 15) - 127 - 14;
#pragma unroll
    for (uint32_t &pair : pairs) {
        const float2 x = unpack_pair<__nv_bfloat16>(pair);
        pair = pack_pair<__half>(x.x * power_of_two(-excess), x.y * power_of_two(-excess));
    }
    return power_of_two(excess);
}

// A thread's values of one query row in the operands' type, and the factor that they lack.
template <class Format>
DEVICE float read_query_row(const char *row, dcd_dtype dtype, const Lane &at,
                            uint32_t (&pairs)[QUERY_PAIRS]) {
    const auto put = [&](int i, uint2 two) {
        pairs[i] = two.x;
        pairs[i + 1] = two.y;
    };
    const auto read = [row](auto type, int offset) {
        using T = decltype(type);
        return HAS_WGMMA ? *reinterpret_cast<const T *>(row + offset) : load_once<T>(row + offset);
    };
    const int quarter = 128 * at.quarter, tail = MLA_VALUE + tail_start(at);
    if (Format::WIDENED && dtype == DCD_E4M3) {
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const uint2 codes = read(uint2{}, quarter + Format::run_start(at, run));
            put(4 * run, e4m3x4_to_f16(codes.x));
            put(4 * run + 2, e4m3x4_to_f16(codes.y));
        }
        put(16, e4m3x4_to_f16(read(uint32_t{}, tail)));
        return 1;
    }
#pragma unroll
    for (int run = 0; run < 4; run++) {
        const uint4 x = read(uint4{}, 2 * (quarter + Format::run_start(at, run)));
        put(4 * run, {x.x, x.y});
        put(4 * run + 2, {x.z, x.w});
    }
    put(16, read(uint2{}, 2 * tail));
    return Format::WIDENED && dtype == DCD_BF16 ? fit_to_f16(pairs) : 1;
}

// ---- Row scales of the values ----

// A row's scale goes into its weights, which are f16, relative to the largest scale so far. Like
// the softmax's maximum, that reference only grows, and the sums shrink to match.
class ValueScales {
  public:
    // Takes a lane's two tokens' scales. Gives the factor for the earlier sums.
    DEVICE float update(float2 scales) {
        const float largest = fmaxf(0, fmaxf(fabsf(scales.x), fabsf(scales.y)));
        const int old = exponent;
        exponent = max(old, (__reduce_max_sync(ALL_LANES, __float_as_int(largest)) >> 23) - 133);
        const float down = power_of_two(-exponent);
        own = pack_pair<__half>(scales.x * down, scales.y * down);
        return power_of_two(max(old - exponent, -127));
    }

    // Scales the A operand of tokens 16 step .. + 15.
    DEVICE void apply(int step, int t, uint32_t (&weights)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const uint32_t pair = lane_read(own, 4 * (2 * step + i / 2) + t);
            weights[i] = multiply_f16_pairs(weights[i], pair);
            weights[i + 1] = multiply_f16_pairs(weights[i + 1], pair);
        }
    }

    DEVICE float reference() const { return power_of_two(exponent); }

  private:
    int exponent = -126; // scales over 2^exponent are below 2^7
    uint32_t own;
};

// ---- One piece ----

// What the scalars of a call come to.
struct Factors {
    float score, value;

    DEVICE explicit Factors(const Params &p)
        : value(scalar_or_one(p.cache.scale, p.shape.format == KV_FP8)) {
        score = value * scalar_or_one(p.q_scale, p.q.dtype == DCD_E4M3) * p.sm_scale * LOG2_E;
    }
};

template <class Format> class Attention {
  public:
    using Half = typename Format::Half;
    using Stage = typename Format::Stage;

    DEVICE Attention(const Params &params, NarrowShared<Format> &shared, const Lane &lane)
        : p(params), s(shared), at(lane) {}

    DEVICE void read_queries(const Piece &piece, float score_factor) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint32_t pairs[QUERY_PAIRS];
            const int row = at.g + 8 * h;
            const char *query =
                HAS_WGMMA ? s.q[row] : query_at(p, piece.first_row + min(row, piece.rows - 1));
            to_log2[h] = read_query_row<Format>(query, p.q.dtype, at, pairs) *
                         (score_factor * Format::KEY_GAIN);
#pragma unroll
            for (int i = 0; i < QUERY_PAIRS; i++) q.step[i / 2][h + i % 2 * 2] = pairs[i];
        }
        Format::arrange(q);
        // ptxas would leave these where the loads put them, and copy four into line for every mma.
        // It cannot tell that this changes nothing.
        const uint32_t zero = p.shape.heads >> 31;
#pragma unroll
        for (int i = 0; i < 4 * KEY_STEPS; i++) q.step[i / 4][i % 4] ^= zero;
    }

    // `visible` counts the tokens, from the tile's first, that this thread's softmax row sees.
    DEVICE void add_tile(int stage_number, int visible) {
        const Stage &stage = s.stages[stage_number];
        typename Format::Values raw;
        [[maybe_unused]] float2 row_scales;
        score(stage);
        Format::load_values(stage, at, raw);
        if constexpr (SCALED) row_scales = Format::value_scales(stage, at);
        const uint32_t present = s.present[stage_number][own_token() / (TILE / LOAD_WARPS)];
        sync_compute_warps();
        if (threadIdx.x == 0) s.barriers.empty[stage_number].arrive();

        weigh(present >> own_token() % (TILE / LOAD_WARPS), visible - own_token());
        uint32_t values[TILE / 8][8];
#pragma unroll
        for (int j = 0; j < TILE / 8; j++) Format::widen(raw[j], values[j]);
        float rescale = 1;
        if constexpr (SCALED) rescale = value_scales.update(row_scales);
        sync_compute_warps();

        accumulate(values, rescale);
    }

    DEVICE void store(const Piece &piece, float value_factor) {
#pragma unroll
        for (int d = 1; d < 16; d *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, d);
        s.totals[own_row()] = {sum == 0 ? 0 : __fdividef(1, sum), top + (__log2f(sum) - BOOST)};
        float bounds[2] = {};
#pragma unroll
        for (int h = 0; h < 2; h++) {
#pragma unroll
            for (int i = 0; i < 16; i++)
                bounds[h] = fmaxf(bounds[h], fabsf(sums[i / 2][2 * h + i % 2]));
            bounds[h] = fmaxf(bounds[h], __shfl_xor_sync(ALL_LANES, bounds[h], 1));
            bounds[h] = fmaxf(bounds[h], __shfl_xor_sync(ALL_LANES, bounds[h], 2));
        }
        sync_compute_warps();
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int row = at.g + 8 * h;
            if (row >= piece.rows) break;
            const float2 total = s.totals[row];
            float factor = total.x * Format::VALUE_GAIN * value_factor;
            if constexpr (SCALED) factor *= value_scales.reference();
            const ResultRow<MLA_VALUE> result(p, piece, row, factor, bounds[h]);
#pragma unroll
            for (int run = 0; run < 2; run++) {
                float columns[8];
#pragma unroll
                for (int i = 0; i < 8; i++) columns[i] = Format::result(sums, h, run, i);
                result.store(PARTIAL_GROUP * at.warp + Format::result_column(at, run), columns);
            }
            if (at.t == 0) result.finish(p, piece, row, at.warp, total.y);
        }
    }

    DEVICE static int own_row() { return threadIdx.x / 16; }

  private:
    static constexpr int TILE = Format::TILE, OWN_TOKENS = TILE / 16;
    static constexpr bool SCALED = Format::SCALED;
    // Weights are 2^BOOST too large, which keeps small ones normal in f16 and cancels in the end.
    static constexpr int BOOST = IS_BF16<Half> ? 0 : 8;
    // `top` goes this far above a new largest score, so that it seldom moves.
    static constexpr float HEADROOM = 2;

    template <class T> struct alignas(sizeof(T) * OWN_TOKENS) Own { T of[OWN_TOKENS]; };

    const Params &p;
    NarrowShared<Format> &s;
    const Lane at;
    Query q;
    float to_log2[2];
    float top = LOWEST_SCORE, sum = 0;
    float sums[8][4] = {};
    ValueScales value_scales;

    DEVICE static int own_token() { return threadIdx.x % 16 * OWN_TOKENS; }

    DEVICE void score(const Stage &stage) {
        float scores[TILE / 16][4] = {};
        Format::score(stage, at, q, scores);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            const int token = TILE / 2 * at.half + 8 * j + 2 * at.t;
#pragma unroll
            for (int h = 0; h < 2; h++)
                *reinterpret_cast<float2 *>(&s.scores[at.quarter][at.g + 8 * h][token]) = {
                    scores[j][2 * h] * to_log2[h], scores[j][2 * h + 1] * to_log2[h]};
        }
    }

    DEVICE void weigh(uint32_t present, int visible) {
        float x[OWN_TOKENS];
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const auto part =
                *reinterpret_cast<const Own<float> *>(&s.scores[quarter][own_row()][own_token()]);
#pragma unroll
            for (int i = 0; i < OWN_TOKENS; i++) x[i] = quarter ? x[i] + part.of[i] : part.of[i];
        }
        if (p.shape.capped) {
#pragma unroll
            for (float &score : x) score = cap_score(p, score);
        }
        float largest = -INFINITY, shrink = 1;
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; i++) {
            if (!(present >> i & 1) || i >= visible) x[i] = -INFINITY;
            largest = fmaxf(largest, x[i]);
        }
        if (any_lane(largest > top)) {
            largest = lane_max<16>(largest);
            const float old_top = top;
            top = largest > top ? largest + HEADROOM : top;
            shrink = fast_exp2(old_top - top);
            sum *= shrink;
        }
        s.shrink[own_row()] = shrink;
#pragma unroll
        for (float &score : x) {
            score = fast_exp2(score - top + BOOST);
            sum += score;
        }
        auto *weights = reinterpret_cast<uint32_t *>(&s.weights[own_row()][own_token()]);
        if constexpr (OWN_TOKENS == 2)
            *weights = pack_pair<Half>(x[0], x[1]);
        else
            *reinterpret_cast<uint2 *>(weights) = {pack_pair<Half>(x[0], x[1]),
                                                   pack_pair<Half>(x[2], x[3])};
        if constexpr (Format::TERMS == 2)
            if (out_is_f16(p))
                *reinterpret_cast<uint2 *>(&s.weights[NARROW_ROWS + own_row()][own_token()]) = {
                    rounded_off(x[0], x[1]), rounded_off(x[2], x[3])};
    }

    DEVICE static uint32_t rounded_off(float low, float high) {
        const float2 rounded = unpack_pair<Half>(pack_pair<Half>(low, high));
        return pack_pair<Half>(low - rounded.x, high - rounded.y);
    }

    DEVICE void accumulate(const uint32_t (&values)[TILE / 8][8], float rescale) {
        const float shrink[2] = {s.shrink[at.g] * rescale, s.shrink[at.g + 8] * rescale};
#pragma unroll
        for (int c = 0; c < 8; c++) {
#pragma unroll
            for (int i = 0; i < 4; i++) sums[c][i] *= shrink[i / 2];
        }
        add_term(values, 0);
        if (Format::TERMS == 2 && out_is_f16(p)) add_term(values, 1);
    }

    DEVICE void add_term(const uint32_t (&values)[TILE / 8][8], int term) {
#pragma unroll
        for (int step = 0; step < TILE / 16; step++) {
            uint32_t weights[4];
            load_matrices(
                weights,
                shared_address(
                    &s.weights[term * NARROW_ROWS + at.lane % 16][16 * step + at.lane / 16 * 8]));
            if constexpr (SCALED) value_scales.apply(step, at.t, weights);
#pragma unroll
            for (int c = 0; c < 8; c++)
                mma_16x8x16<Half>(sums[c], weights, values[2 * step][c], values[2 * step + 1][c]);
        }
    }
};

// ---- The two roles ----

template <class Format> DEVICE void compute(const Params &p, NarrowShared<Format> &s, int warp) {
    const Lane at(warp, threadIdx.x % WARP_SIZE);
    Ring<Format::STAGES> ring;
    int q_parity = 1;
    do {
        Piece piece;
        for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);) {
            Attention<Format> attention(p, s, at);
            int visible = piece.visible(p, attention.own_row());
            wait_for_previous_grid();
            const Factors factors(p);
            if (HAS_WGMMA) s.q_full.wait(q_parity ^= 1);
            attention.read_queries(piece, factors.score);
            fence_async_proxy(); // or the next piece's copy may overtake these loads
            __syncwarp();
            if (HAS_WGMMA && at.lane == 0) s.q_empty.arrive();
#pragma unroll 1
            for (int left = piece.count; left > 0; left -= Format::TILE) {
                s.barriers.wait_until_full(ring);
                attention.add_tile(ring.slot, visible);
                visible -= Format::TILE;
                ring.advance();
            }
            attention.store(piece, factors.value);
        }
    } while (s.schedule.next_window(p));
}

template <class Format> DEVICE void load(const Params &p, NarrowShared<Format> &s, int warp) {
    Loader<Format> loader(p, s, warp);
    do {
        Piece piece;
        for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
            loader.load(piece);
    } while (s.schedule.template next_window<false>(p));
    finish_runs();
}

// Chips without wgmma get formats that fit in the least shared memory that any of them has.
template <class Format> constexpr size_t COMPACT_BYTES = offsetof(NarrowShared<Format>, q);
template <class Format> constexpr bool IS_COMPACT = COMPACT_BYTES<Format> <= LEAST_SHARED_BYTES;

template <class Format>
__global__ void __maxnreg__(LAUNCH_REGISTERS) mla_narrow(const __grid_constant__ Params p) {
    only_if<HAS_WGMMA ? Format::STAGES == 2 : IS_COMPACT<Format>>();
    extern __shared__ __align__(128) char memory[];
    auto &s = *reinterpret_cast<NarrowShared<Format> *>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_SIZE, 0);
    open_in_groups(p, s, true);
    if (warp >= COMPUTE_WARPS) {
        shrink_registers<LOAD_REGISTERS>();
        load(p, s, warp - COMPUTE_WARPS);
    } else {
        grow_registers<COMPUTE_REGISTERS>();
        compute(p, s, warp);
    }
    wait_for_previous_grid(); // even with no piece, the grid must not end before that one
}

template <class Format> AttentionKernel describe() {
    return {mla_narrow<Format>, THREADS,
            int(cuda_chip.wgmma ? sizeof(NarrowShared<Format>) : COMPACT_BYTES<Format>),
            NARROW_ROWS, Format::TILE == 32 ? 5 : 6};
}

} // namespace

AttentionKernel narrow_kernel(const mla_decode_shape &shape) {
    switch (shape.format) {
    case KV_BF16:
        return describe<Plain<__nv_bfloat16>>();
    case KV_F16:
        return describe<Plain<__half>>();
    case KV_FP8:
        return cuda_chip.wgmma ? describe<Fp8<64, 2>>() : describe<Fp8<32, 4>>();
    case KV_MXFP4:
        return describe<Mxfp4Rows>();
    default:
        return cuda_chip.wgmma ? describe<Fp8Ds<64, 2>>() : describe<Fp8Ds<32, 3>>();
    }
}

} // namespace mla
