// The attention kernel for few query rows, on mma.m16n8k16 with the cache as its A operand and
// eight query rows as its columns. It serves every shape and format. docs/kernels/mla.md says why
// it has this shape.
//
// The last four warps load (load.cuh). The first eight take each tile through three steps, with a
// barrier after each of the first two:
//
//   Scores    warp w: half w / 4 of the tokens, quarter w % 4 of the key. It keeps its part of the
//             queries in registers. The quarters' sums meet in shared memory. The values are read
//             now too, so that the stage is free at the first barrier.
//   Softmax   8 or 16 neighbouring threads: one query row. They keep its running maximum, and each
//             its own part of the sum. The weights go back to shared memory.
//   Values    warp w: output columns 64 w .. + 63, summed in registers. Lane 4 g + t has query rows
//             2 t and 2 t + 1 of each eight.
//
// Where two blocks share an SM, each has four such warps, which do the work of two.
// formats.cuh says which bytes a thread holds.
#include "kernels/cuda/mla/kernels.h"
#include "kernels/cuda/mla/narrow/load.cuh"
#include "kernels/cuda/mla/narrow/mxfp4.cuh"
#include "kernels/cuda/mla/scores.cuh"
#include "kernels/gpu/attention/results.cuh"
#include "kernels/gpu/formats.cuh"

#include <algorithm>

namespace mla {
namespace {

// With eight query rows a block leaves over half of an SM's registers, and so can start beside a
// product. With more it leaves the merge kernel's, or a second block's.
template <class S> struct Registers {
    static constexpr int LAUNCH = !HAS_WGMMA ? 168 : S::ROWS == 8 ? 80 : 128;
    static constexpr int LOAD = S::ROWS == 16 && S::WARPS == 8 ? 64 : 48;
    static constexpr int COMPUTE = LAUNCH + (LAUNCH - LOAD) * GROUP_WARPS / S::WARPS;
};

// ---- Queries ----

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

// A thread's values of one query row, which is e4m3 or else has 16-bit values.
template <class Format, bool E4M3>
DEVICE void read_query_row(const char *row, const Lane &at, uint32_t (&pairs)[QUERY_PAIRS]) {
    const auto put = [&](int i, uint2 two) {
        pairs[i] = two.x;
        pairs[i + 1] = two.y;
    };
#pragma unroll
    for (int run = 0; run < 4; run++) {
        const int column = 128 * at.quarter + Format::run_start(at, run);
        if constexpr (E4M3) {
            const uint2 codes = load_once<uint2>(row + column);
            put(4 * run, e4m3x4_to_f16(codes.x));
            put(4 * run + 2, e4m3x4_to_f16(codes.y));
        } else {
            const uint4 x = load_once<uint4>(row + 2 * column);
            put(4 * run, {x.x, x.y});
            put(4 * run + 2, {x.z, x.w});
        }
    }
    const int tail = MLA_VALUE + tail_start(at);
    put(16,
        E4M3 ? e4m3x4_to_f16(load_once<uint32_t>(row + tail)) : load_once<uint2>(row + 2 * tail));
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

    // For the weights of tokens 8 group + 2 t and the next.
    DEVICE uint32_t factors(int group, int t) const { return lane_read(own, 4 * group + t); }

    DEVICE float reference() const { return power_of_two(exponent); }

  private:
    int exponent = -126; // scales over 2^exponent are below 2^7
    uint32_t own;
};

// ---- One piece ----

template <class S> class Attention {
  public:
    // Waits for the previous kernel. Spare rows repeat the last.
    DEVICE Attention(const Params &params, S &shared, int slot) : p(params), s(shared) {
        const Lane at;
        const Piece &piece = s.pieces[slot][0];
        const int row = at.thread / ROW_LANES;
        visible = piece.visible(p, min(row, piece.rows - 1)) - own_token();
        if (weighs())
            s.places[slot][row] =
                row < piece.rows ? ResultRow<MLA_VALUE>::place(p, piece, row) : nullptr;
        read_queries(piece, at);
    }

    DEVICE void add_tile(int stage, bool first) {
        if (CRAMPED) at = Lane();
        const uint32_t rows = shared_address(s.stages[stage]);
        Values values;
        score(rows);
        load_values(rows, values);
        const auto present =
            reinterpret_cast<const Several<uint32_t, TILE / 32> &>(s.present[stage]);
        sync();
        if (at.thread == THREADS - 1) s.barriers.empty[stage].arrive();

        const bool moved = weighs() && weigh(present.of);
        const float rescale = SCALED ? value_scales.update(values.scales) : 1;
        const bool shrinks = any_in_group<THREADS>(BARRIER, !first && (moved || rescale != 1));

        if (shrinks) shrink_sums(rescale);
        Weights weights;
#pragma unroll
        for (int group = 0; group < TILE / 8; group += 2) {
            if (group % 4 == 0) load_weights(group, weights);
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) add_values(values, slice, group, weights);
        }
    }

    DEVICE void store(int slot) {
        const Lane at;
        const Piece &piece = s.pieces[slot][0];
        const bool whole = piece.whole;
        const float total = lane_sum<ROW_LANES>(sum);
        const float log2_sum = top + (__log2f(total) - BOOST);
        const int own_row = at.thread / ROW_LANES;
        if (weighs())
            s.totals[own_row] = {total == 0 ? 0
                                            : __fdividef(1, total) * Format::VALUE_GAIN *
                                                  (Format::WIDENED ? s.cache_scale : 1),
                                 log2_sum};
        float bounds[2 * EIGHTS] = {};
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
#pragma unroll
            for (int c = 0; c < 8 * SLICES; c++) bounds[i] = fmaxf(bounds[i], fabsf(sum_of(i, c)));
#pragma unroll
            for (int mask = 4; mask < WARP_SIZE; mask *= 2)
                bounds[i] = fmaxf(bounds[i], lane_xor(bounds[i], mask));
        }
        sync();
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
            const int row = i / 2 * 8 + 2 * at.t + i % 2;
            char *place = s.places[slot][row];
            __builtin_assume(__isGlobal(place));
            const float2 end = s.totals[row];
            const float factor = SCALED ? end.x * value_scales.reference() : end.x;
            const ResultRow<MLA_VALUE> result(p, place, whole, factor, bounds[i]);
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                float x[8];
#pragma unroll
                for (int c = 0; c < 8; c++) x[c] = sum_of(i, 8 * slice + c);
                const uint4 packed = result.pack(x);
                if (place) result.store(own_column(at, slice), packed);
            }
            if (place && !whole && at.g < SLICES)
                result.finish_partial(SLICES * at.warp + at.g, end.y);
        }
        if (whole && own_row < piece.rows && at.thread % ROW_LANES == 0)
            store_lse(p, query_row(p, piece.first_row + own_row), log2_sum);
    }

  private:
    using Format = typename S::Format;
    using Half = typename Format::Half;
    static constexpr int ROWS = S::ROWS, EIGHTS = ROWS / 8, TILE = S::TILE;
    static constexpr int THREADS = S::WARPS * WARP_SIZE, BARRIER = 1;
    static constexpr int SLICES = MLA_VALUE / PARTIAL_GROUP / S::WARPS;
    // In the softmax a thread has runs of four tokens.
    static constexpr int ROW_LANES = TILE == 64 && THREADS >= 16 * ROWS ? 16 : 8;
    static constexpr int RUNS = TILE / 4 / ROW_LANES;
    static constexpr bool SCALED = Format::SCALED;
    // These have no registers in which to keep their addresses.
    static constexpr bool CRAMPED = TILE == 64
                                        ? ROWS == 24 || SCALED || std::is_same_v<Format, Mxfp4Rows>
                                        : !Format::WIDENED && ROWS == (HAS_WGMMA ? 8 : 24);
    // Weights are 2^BOOST too large, which keeps small ones normal in f16 and cancels in the end.
    static constexpr int BOOST = IS_BF16<Half> ? 0 : 8;
    // `top` goes this far above a new largest score, so that it seldom moves.
    static constexpr float HEADROOM = 2;

    struct Values {
        typename Format::Values raw[TILE / 8][SLICES];
        float2 scales; // if SCALED, of the lane's two tokens
    };
    using Weights = uint32_t[Format::TERMS][EIGHTS][4]; // of four groups of tokens
    template <class T, int N> struct alignas(sizeof(T) * N) Several { T of[N]; };

    const Params &p;
    S &s;
    Lane at;
    Query q[EIGHTS];
    int visible; // tokens, from the thread's first in this tile
    float top = LOWEST_SCORE, sum = 0;
    float sums[4 * SLICES][EIGHTS][4] = {};
    ValueScales value_scales;

    DEVICE static void sync() { named_barrier_sync(BARRIER, THREADS); }
    DEVICE bool weighs() const { return at.thread < ROWS * ROW_LANES; }
    DEVICE int own_token() const { return at.thread % ROW_LANES * 4; }
    DEVICE static int own_column(const Lane &at, int slice) {
        return PARTIAL_GROUP * (SLICES * at.warp + slice) + 8 * at.g;
    }
    // Of the thread's query row i and its column c.
    DEVICE float &sum_of(int i, int c) { return sums[c / 2][i / 2][c % 2 * 2 + i % 2]; }

    DEVICE void read_queries(const Piece &piece, const Lane &at) {
        const char *rows[EIGHTS];
#pragma unroll
        for (int e = 0; e < EIGHTS; e++)
            rows[e] = query_at(p, piece.first_row + min(8 * e + at.g, piece.rows - 1));
        wait_with_addresses(rows[0], rows[EIGHTS / 2], rows[EIGHTS - 1]);
        start_next_grid();
        const bool e4m3 = Format::WIDENED && p.q.dtype == DCD_E4M3;
        const float cache_scale = scalar_or_one(p.cache.scale, std::is_same_v<Format, Fp8Rows>);
        const float q_scale = scalar_or_one(p.q_scale, e4m3);
        if (e4m3) {
#pragma unroll
            for (int e = 0; e < EIGHTS; e++) read_query_row<Format, true>(rows[e], at, q[e].pair);
        } else {
#pragma unroll
            for (int e = 0; e < EIGHTS; e++) read_query_row<Format, false>(rows[e], at, q[e].pair);
        }
        if constexpr (Format::WIDENED) {
            s.cache_scale = cache_scale;
            float gains[EIGHTS];
#pragma unroll
            for (float &x : gains)
                x = cache_scale * q_scale * p.sm_scale * LOG2_E * Format::KEY_GAIN;
            if (p.q.dtype == DCD_BF16) {
#pragma unroll
                for (int e = 0; e < EIGHTS; e++) gains[e] *= fit_to_f16(q[e].pair);
            }
#pragma unroll
            for (int e = 0; e < EIGHTS; e++) {
                s.gains[8 * e + at.g][at.quarter] = gains[e];
                Format::arrange(q[e]);
            }
        }
    }

    DEVICE void score(uint32_t rows) {
        constexpr int TOKENS = TILE * GROUP_WARPS / S::WARPS,
                      SIXTEENS = TOKENS > 16 && (HAS_WGMMA || !CRAMPED) ? 2 : 1;
        const int own = S::WARPS > GROUP_WARPS ? at.warp / 4 * TOKENS : 0;
#pragma unroll
        for (int first = 0; first < TOKENS; first += 16 * SIXTEENS) {
            Dots<SIXTEENS, EIGHTS> dots = {};
            Format::score(rows + (own + first) * Format::PITCH, at, q, dots);
            float *to = &s.dots[at.quarter][2 * at.t][own + first + at.g];
#pragma unroll
            for (int n = 0; n < 4 * SIXTEENS * EIGHTS; n++) {
                const int j = n / (4 * EIGHTS), e = n / 4 % EIGHTS, h = n / 2 % 2, b = n % 2;
                to[(8 * e + b) * (TILE + 4) + 16 * j + 8 * h] = dots[j][e][2 * h + b];
            }
        }
    }

    DEVICE void load_values(uint32_t rows, Values &values) const {
#pragma unroll
        for (int i = 0; i < TILE / 8 * SLICES; i++)
            Format::load_values(rows + i / SLICES * 8 * Format::PITCH, at,
                                own_column(at, i % SLICES), values.raw[i / SLICES][i % SLICES]);
        if constexpr (SCALED)
            values.scales = Format::value_scales(rows, 2 * at.lane % TILE, own_column(at, 0));
    }

    // The thread's scores, in base 2.
    DEVICE void join_quarters(int row, float (&x)[4 * RUNS]) const {
        const auto gains = reinterpret_cast<const Several<float, 4> &>(s.gains[row]);
#pragma unroll
        for (int n = 0; n < 4 * RUNS; n++) {
            const int run = n / 4, quarter = n % 4;
            const float gain = Format::WIDENED ? gains.of[quarter] : p.sm_scale * LOG2_E;
            const auto part = reinterpret_cast<const Several<float, 4> &>(
                s.dots[quarter][row][32 * run + own_token()]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[4 * run + i] =
                    quarter ? fmaf(part.of[i], gain, x[4 * run + i]) : part.of[i] * gain;
        }
    }

    // True if any of the warp's rows has a new `top`.
    DEVICE bool weigh(const uint32_t (&present)[TILE / 32]) {
        const int row = at.thread / ROW_LANES;
        float x[4 * RUNS], largest = -INFINITY, shrink = 1;
        join_quarters(row, x);
        if (p.shape.capped) {
#pragma unroll
            for (float &score : x) score = cap_score(p, score);
        }
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            const uint32_t bits = own_token() < 32 ? present[i / 4] : present[TILE / 32 - 1];
            if (!(bits >> own_token() % 32 >> i % 4 & 1) || i / 4 * 32 + i % 4 >= visible)
                x[i] = -INFINITY;
            largest = fmaxf(largest, x[i]);
        }
        visible -= TILE;
        const bool moves = any_lane(largest > top);
        if (moves) {
            largest = lane_max<ROW_LANES>(largest);
            const float old_top = top;
            top = largest > top ? largest + HEADROOM : top;
            shrink = fast_exp2(old_top - top);
            sum *= shrink;
        }
        s.shrink[row] = shrink;
#pragma unroll
        for (float &score : x) {
            score = fast_exp2(score - top + BOOST);
            sum += score;
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            store_weights(&s.weights[row][32 * run + own_token()], x + 4 * run);
        return moves;
    }

    // Of a run. Each term has what the one before it has rounded off.
    DEVICE static void store_weights(uint16_t *to, float *x) {
#pragma unroll
        for (int term = 0; term < Format::TERMS; term++) {
            const uint2 pairs = {pack_pair<Half>(x[0], x[1]), pack_pair<Half>(x[2], x[3])};
            *reinterpret_cast<uint2 *>(to + term * ROWS * (TILE + 8)) = pairs;
            const float2 low = unpack_pair<Half>(pairs.x), high = unpack_pair<Half>(pairs.y);
            x[0] -= low.x, x[1] -= low.y, x[2] -= high.x, x[3] -= high.y;
        }
    }

    DEVICE void shrink_sums(float rescale) {
        const Lane at;
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
            const float factor = s.shrink[i / 2 * 8 + 2 * at.t + i % 2] * rescale;
#pragma unroll
            for (int c = 0; c < 8 * SLICES; c++) sum_of(i, c) *= factor;
        }
    }

    DEVICE void load_weights(int first_group, Weights &weights) const {
        const uint32_t own =
            shared_address(&s.weights[at.lane % 8][8 * (first_group + at.lane / 8)]);
#pragma unroll
        for (int i = 0; i < Format::TERMS * EIGHTS; i++)
            load_matrices(weights[i / EIGHTS][i % EIGHTS], own + 8 * i * sizeof *s.weights);
        if constexpr (SCALED) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint32_t factors = value_scales.factors(first_group + i, at.t);
#pragma unroll
                for (auto &four : weights[0]) four[i] = multiply_f16_pairs(four[i], factors);
            }
        }
    }

    // Of that group of tokens and the next. Widening only now keeps the tensor cores busy
    // meanwhile.
    DEVICE void add_values(const Values &values, int slice, int group, const Weights &weights) {
        uint32_t early[8], late[8];
        Format::widen(values.raw[group][slice], early);
        Format::widen(values.raw[group + 1][slice], late);
#pragma unroll
        for (int term = 0; term < Format::TERMS; term++) {
            if (term > 0 && !out_is_f16(p)) break;
#pragma unroll
            for (int n = 0; n < 4 * EIGHTS; n++) {
                const int c = n / EIGHTS * 2, e = n % EIGHTS;
                mma_16x8x16<Half>(sums[4 * slice + c / 2][e],
                                  {early[c], early[c + 1], late[c], late[c + 1]},
                                  weights[term][e][group % 4], weights[term][e][group % 4 + 1]);
            }
        }
    }
};

// ---- The two roles ----

// Until the loaders close the schedule's window. False if their guess was wrong.
template <class S>
DEVICE bool attend_pieces(const Params &p, S &s, Turn<2> &mail, Turn<S::STAGES> &ring) {
#pragma unroll 1
    for (;;) {
        s.mail.wait_until_full(mail);
        int left = s.pieces[mail.slot()][0].count;
        const bool closes = left == 0;
        if (!closes) {
            Attention<S> attention(p, s, mail.slot());
            bool first = true;
#pragma unroll 1
            do {
                s.barriers.wait_until_full(ring);
                attention.add_tile(ring.slot(), first);
                first = false;
                ring.advance();
            } while ((left -= S::TILE) > 0);
            if (s.guess_held()) attention.store(mail.slot());
        }
        s.mail.release(mail);
        mail.advance();
        if (closes) break;
    }
    Guess<S::WINDOW>::wait();
    return s.guess_held();
}

template <class S> DEVICE void compute(const Params &p, S &s) {
    Turn<2> mail;
    Turn<S::STAGES> ring;
#pragma unroll 1
    for (;;) {
        s.schedule.open(p);
#pragma unroll 1
        while (attend_pieces(p, s, mail, ring))
            if (!s.schedule.next_window(p)) return;
    }
}

// Chips without wgmma get what fits in the least shared memory that any of them has.
template <class S> constexpr bool IS_COMPACT = sizeof(S) <= LEAST_SHARED_BYTES;

template <class S>
__global__ void __maxnreg__(Registers<S>::LAUNCH) mla_narrow(const __grid_constant__ Params p) {
    only_if<HAS_WGMMA ? !std::is_same_v<typename S::Format, Mxfp4Rows> : IS_COMPACT<S>>();
    extern __shared__ __align__(128) char memory[];
    S &s = *reinterpret_cast<S *>(memory);
    const bool guessed = Guess<S::WINDOW>(p).pending();
    if (threadIdx.x == 3 * WARP_SIZE) s.init_barriers(guessed && !p.settled);
    if (lane_read(threadIdx.x / WARP_SIZE, 0) < S::WARPS) {
        grow_registers<Registers<S>::COMPUTE>();
        compute(p, s);
    } else {
        shrink_registers<Registers<S>::LOAD>();
        Loader<S>(p, s, guessed).run();
    }
}

template <class Format, int ROWS, int WARPS, int TILE, int STAGES, int WINDOW = 256>
AttentionKernel describe() {
    using S = NarrowShared<Format, ROWS, WARPS, TILE, STAGES, WINDOW>;
    if (!cuda_chip.wgmma && !IS_COMPACT<S>) return {};
    return {
        mla_narrow<S>,      (WARPS + GROUP_WARPS) * WARP_SIZE, sizeof(S),  ROWS,
        TILE == 32 ? 5 : 6, WARPS == GROUP_WARPS ? 2 : 1,      MAX_PIECES, !overlaps_launches()};
}

// Rows of 16-bit values need too few instructions to gain by a second block.
template <class Half, class Format = Plain<Half>> Kernels for_16_bits() {
    return {describe<Format, 8, 8, 32, 2>(), describe<Format, 16, 8, 32, 2>(),
            describe<Format, 24, 8, 32, 2>()};
}

template <class Format, int SHORT_STAGES> Kernels for_e4m3() {
    Kernels kernels = {};
    constexpr int SMALL_WINDOW = 96; // in 99 KiB, long tiles are worth more than a wide window
    static_assert(IS_COMPACT<NarrowShared<Fp8Rows, 16, 8, 64, 2, SMALL_WINDOW>>);
    if (cuda_chip.wgmma)
        kernels[NARROW_16] = describe<Format, 16, 8, 64, 2>();
    else if constexpr (Format::SCALED)
        kernels[NARROW_16] = describe<Format, 16, 8, 32, SHORT_STAGES>();
    else
        kernels[NARROW_16] = describe<Format, 16, 8, 64, 2, SMALL_WINDOW>();
    kernels[NARROW_PAIR] = describe<Format, 16, 4, 64, 2>();
    if constexpr (!Format::SCALED) {
        kernels[NARROW_8] = describe<Format, 8, 8, 32, SHORT_STAGES>();
        kernels[NARROW_24] = describe<Format, 24, 8, 64, 2>();
    }
    return kernels;
}

} // namespace

Kernels narrow_kernels(kv_format format) {
    switch (format) {
    case KV_BF16:
        return for_16_bits<__nv_bfloat16>();
    case KV_F16:
        return for_16_bits<__half>();
    case KV_FP8:
        return for_e4m3<Fp8Rows, 4>();
    case KV_FP8_DS:
        return for_e4m3<Fp8DsRows, 3>();
    default:
        if (cuda_chip.wgmma) return {};
        return {AttentionKernel{}, describe<Mxfp4Rows, 16, 8, 64, 3>()};
    }
}

} // namespace mla
