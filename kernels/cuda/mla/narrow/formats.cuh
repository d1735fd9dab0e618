// The cache formats as the narrow kernel sees them: how a tile lies in shared memory, and how its
// bytes become the A operands of mma.m16n8k16. Lane = 4 g + t.
//
// A dot product does not care about the order of its terms, nor an output about the order of its
// columns. So each thread takes whatever bytes it can load widely and without bank conflicts, and
// the format says where the query's matching values lie.
//
//   Keys    A warp takes a quarter of some rows: values 128 quarter .. + 127, and 16 of the last
//           64, the *tail*. A thread holds token g of each group of eight: four *runs* of eight
//           adjacent values, and four values of the tail. Nine mma steps.
//   Values  A warp takes *slices* of 64 columns of all rows. Of a slice a thread holds columns
//           8 g .. + 7, for tokens 2 t and 2 t + 1 of each group, a pair of tokens to a register.
#ifndef DECODED_KERNELS_CUDA_MLA_NARROW_FORMATS_CUH
#define DECODED_KERNELS_CUDA_MLA_NARROW_FORMATS_CUH

#include "kernels/cuda/ptx.cuh"
#include "kernels/gpu/attention/schedule.cuh"

namespace mla {

constexpr int KEY_STEPS = 9, QUERY_PAIRS = 2 * KEY_STEPS;

// Made anew, so that code which runs once for a piece keeps no registers busy in between.
struct Lane {
    int thread = this_thread() % (8 * WARP_SIZE);
    int warp = thread / WARP_SIZE, quarter = warp % 4;
    int lane = thread % WARP_SIZE, g = lane / 4, t = lane % 4;
};

// A thread's values of query row g of an eight, as B operands.
struct Query {
    uint32_t pair[QUERY_PAIRS];
    uint32_t tail_rest[2]; // fp8_ds only: what the tail lost by rounding to bf16
};

// Of SIXTEENS times 16 tokens. [j][e][2 h + b] is for token 16 j + 8 h + g and query row 8 e + 2 t
// + b.
template <int SIXTEENS, int EIGHTS> using Dots = float[SIXTEENS][EIGHTS][4];

// `upper` and `lower` have four values each, of tokens g and g + 8.
template <class Half, int EIGHTS>
DEVICE void add_step(float (&dots)[EIGHTS][4], const Query (&q)[EIGHTS], int step, uint2 upper,
                     uint2 lower) {
#pragma unroll
    for (int e = 0; e < EIGHTS; e++)
        mma_16x8x16<Half>(dots[e], {upper.x, lower.x, upper.y, lower.y}, q[e].pair[2 * step],
                          q[e].pair[2 * step + 1]);
}

// Rows lie an odd multiple of 32 bytes apart. In this order within each eight, both the key loads
// and the value loads miss each other's banks.
DEVICE int row_of(int token) {
    const int odd = token & 1;
    return (token & ~7) + odd * 4 + ((token >> 1 & 3) ^ odd * 2);
}

DEVICE int tail_start(const Lane &at) { return 16 * at.quarter + 4 * at.t; }

// What a format has unless it says otherwise. Its functions are given the shared-memory address of
// the first of their `rows`.
struct FormatDefaults {
    using Half = __half;                                 // the operands' type
    static constexpr bool WIDENED = true;                // the query's type is not the cache's
    static constexpr bool SCALED = false;                // rows have scales of their own
    static constexpr int TERMS = 1;                      // of a weight, if the results are f16
    static constexpr float KEY_GAIN = 1, VALUE_GAIN = 1; // what the scores and the sums lack

    // What the loader brings for a row beside its bytes.
    struct Scales {
        DEVICE void load(const char *) {}
    };
    DEVICE static void store_scales(char *, Scales) {}

    DEVICE static int run_start(const Lane &at, int run) { return 32 * run + 8 * at.t; }
    DEVICE static void arrange(Query &) {}
};

// ---- bf16 and f16 ----

template <class Type> struct Plain : FormatDefaults {
    using Half = Type;
    using Values = uint4[2]; // of a group of tokens and a slice
    static constexpr bool WIDENED = false;
    static constexpr int ROW_BYTES = 2 * MLA_KEY, PITCH = 1184;

    // ptxas would leave keys where the loads put them, and copy four into line for every mma. It
    // cannot tell that this changes nothing.
    DEVICE static uint2 moved(uint2 key) { return {key.x ^ blockIdx.z, key.y ^ blockIdx.z}; }

    template <int SIXTEENS, int EIGHTS>
    DEVICE static void score(uint32_t rows, const Lane &at, const Query (&q)[EIGHTS],
                             Dots<SIXTEENS, EIGHTS> &dots) {
        const uint32_t first = rows + row_of(at.g) * PITCH;
#pragma unroll
        for (int run = 0; run < 4; run++) {
#pragma unroll
            for (int j = 0; j < SIXTEENS; j++) {
                const uint32_t own =
                    first + 16 * j * PITCH + 2 * (128 * at.quarter + run_start(at, run));
                const uint4 upper = load_shared_16(own), lower = load_shared_16(own + 8 * PITCH);
                add_step<Half>(dots[j], q, 2 * run, moved({upper.x, upper.y}),
                               moved({lower.x, lower.y}));
                add_step<Half>(dots[j], q, 2 * run + 1, moved({upper.z, upper.w}),
                               moved({lower.z, lower.w}));
            }
        }
#pragma unroll
        for (int j = 0; j < SIXTEENS; j++) {
            const uint32_t own = first + 16 * j * PITCH + 2 * (MLA_VALUE + tail_start(at));
            add_step<Half>(dots[j], q, 8, moved(load_shared_8(own)),
                           moved(load_shared_8(own + 8 * PITCH)));
        }
    }

    DEVICE static void load_values(uint32_t rows, const Lane &at, int column, Values &raw) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            raw[i] = load_shared_16(rows + row_of(2 * at.t + i) * PITCH + 2 * column);
    }

    DEVICE static void widen(const Values &raw, uint32_t (&pairs)[8]) {
        const uint32_t even[4] = {raw[0].x, raw[0].y, raw[0].z, raw[0].w};
        const uint32_t odd[4] = {raw[1].x, raw[1].y, raw[1].z, raw[1].w};
#pragma unroll
        for (int c = 0; c < 8; c++)
            pairs[c] = __byte_perm(even[c / 2], odd[c / 2], c % 2 ? 0x7632 : 0x5410);
    }
};

// ---- fp8 and fp8_ds ----

// The first 512 bytes of a row, which the two formats have in common.
template <int ROW_PITCH> struct E4m3Rows : FormatDefaults {
    using Values = uint2[2];
    static constexpr int PITCH = ROW_PITCH;

    DEVICE static int run_start(const Lane &at, int run) {
        return run / 2 * 64 + 16 * at.t + run % 2 * 8;
    }

    DEVICE static uint32_t key_row(uint32_t rows, const Lane &at, int j, int h) {
        return rows + row_of(at.g) * PITCH + (16 * j + 8 * h) * PITCH;
    }

    // With no conversion instruction a key is taken from its bits, and multiplied by 1.125 * 2^15.
    // That is exact, and only NaN's code overflows.
    static constexpr float CODE_GAIN = HAS_E4M3 ? 1 : E4M3_BITS_F16_GAIN / 0x1.2p15f;
    DEVICE static uint2 widen_keys(uint32_t codes) {
        if (HAS_E4M3) return e4m3x4_to_f16(codes);
        constexpr uint32_t FACTORS = 0x78807880;
        const uint2 small = e4m3x4_bits_as<__half>(codes);
        return {multiply_f16_pairs(small.x, FACTORS), multiply_f16_pairs(small.y, FACTORS)};
    }
    // So an infinite sum of such products stands for NaN.
    DEVICE static float checked(float dot) { return HAS_E4M3 ? dot : fmaf(dot, 0, dot); }

    template <int EIGHTS>
    DEVICE static void add_codes(float (&dots)[EIGHTS][4], const Query (&q)[EIGHTS], int step,
                                 uint32_t upper, uint32_t lower) {
        add_step<__half>(dots, q, step, widen_keys(upper), widen_keys(lower));
    }

    template <int SIXTEENS, int EIGHTS>
    DEVICE static void score_runs(uint32_t rows, const Lane &at, const Query (&q)[EIGHTS],
                                  Dots<SIXTEENS, EIGHTS> &dots) {
#pragma unroll
        for (int run = 0; run < 4; run += 2) {
#pragma unroll
            for (int j = 0; j < SIXTEENS; j++) {
                const int column = 128 * at.quarter + run_start(at, run);
                const uint4 upper = load_shared_16(key_row(rows, at, j, 0) + column);
                const uint4 lower = load_shared_16(key_row(rows, at, j, 1) + column);
                add_codes(dots[j], q, 2 * run, upper.x, lower.x);
                add_codes(dots[j], q, 2 * run + 1, upper.y, lower.y);
                add_codes(dots[j], q, 2 * run + 2, upper.z, lower.z);
                add_codes(dots[j], q, 2 * run + 3, upper.w, lower.w);
            }
        }
    }

    DEVICE static void load_values(uint32_t rows, const Lane &at, int column, Values &raw) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            raw[i] = load_shared_8(rows + row_of(2 * at.t + i) * PITCH + column);
    }

    // As e4m3x4_bits_as, for that byte of two words.
    DEVICE static uint32_t bits_of(uint32_t even, uint32_t odd, int byte) {
        uint32_t pair;
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(pair)
            : "r"(even), "r"(odd), "r"(0xc480 + 0x1111 * byte));
        return pair << 7 & 0xbf80bf80;
    }

    // A value is a key too, so a NaN that is lost here reaches the result through its score.
    static constexpr float VALUE_GAIN = HAS_E4M3 ? 1 : E4M3_BITS_F16_GAIN;
    DEVICE static void widen(const Values &raw, uint32_t (&pairs)[8]) {
#pragma unroll
        for (int c = 0; c < 8; c += 2) {
            const uint32_t even = c < 4 ? raw[0].x : raw[0].y, odd = c < 4 ? raw[1].x : raw[1].y;
            const uint2 wide =
                HAS_E4M3 ? e4m3x4_to_f16(__byte_perm(even, odd, c % 4 ? 0x7362 : 0x5140))
                         : uint2{bits_of(even, odd, c % 4), bits_of(even, odd, c % 4 + 1)};
            pairs[c] = wide.x;
            pairs[c + 1] = wide.y;
        }
    }
};

struct Fp8Rows : E4m3Rows<608> {
    static constexpr int ROW_BYTES = MLA_KEY;
    static constexpr float KEY_GAIN = CODE_GAIN;

    template <int SIXTEENS, int EIGHTS>
    DEVICE static void score(uint32_t rows, const Lane &at, const Query (&q)[EIGHTS],
                             Dots<SIXTEENS, EIGHTS> &dots) {
        score_runs(rows, at, q, dots);
#pragma unroll
        for (int j = 0; j < SIXTEENS; j++) {
            const int column = MLA_VALUE + tail_start(at);
            add_codes(dots[j], q, 8, load_shared_4(key_row(rows, at, j, 0) + column),
                      load_shared_4(key_row(rows, at, j, 1) + column));
#pragma unroll
            for (int i = 0; i < 4 * EIGHTS; i++)
                dots[j][i / 4][i % 4] = checked(dots[j][i / 4][i % 4]);
        }
    }
};

// A warp's quarter of the key is one scale's 128 values, so its sums are scaled in fp32.
struct Fp8DsRows : E4m3Rows<672> {
    static constexpr int ROW_BYTES = MLA_FP8_DS_BYTES;
    static constexpr bool SCALED = true;
    static constexpr int SCALES_AT = MLA_VALUE, TAIL_AT = MLA_VALUE + 16;

    DEVICE static float scale_in(uint32_t row, int quarter) {
        return __uint_as_float(load_shared_4(row + SCALES_AT + quarter * sizeof(float)));
    }

    // The tail of the keys is bf16. Two bf16 values hold an f16 exactly.
    DEVICE static void arrange(Query &q) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t &pair = q.pair[16 + i];
            const float2 exact = unpack_pair<__half>(pair);
            pair = pack_pair<__nv_bfloat16>(exact.x, exact.y);
            const float2 rounded = unpack_pair<__nv_bfloat16>(pair);
            q.tail_rest[i] = pack_pair<__nv_bfloat16>(exact.x - rounded.x, exact.y - rounded.y);
        }
    }

    template <int SIXTEENS, int EIGHTS>
    DEVICE static void score(uint32_t rows, const Lane &at, const Query (&q)[EIGHTS],
                             Dots<SIXTEENS, EIGHTS> &dots) {
        score_runs(rows, at, q, dots);
#pragma unroll
        for (int j = 0; j < SIXTEENS; j++) {
            uint2 tail[2];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float scale = scale_in(key_row(rows, at, j, h), at.quarter);
                tail[h] = load_shared_8(key_row(rows, at, j, h) + TAIL_AT + 2 * tail_start(at));
#pragma unroll
                for (int i = 0; i < 2 * EIGHTS; i++) {
                    float &dot = dots[j][i / 2][2 * h + i % 2];
                    dot = checked(dot) * CODE_GAIN * scale;
                }
            }
            add_step<__nv_bfloat16>(dots[j], q, 8, tail[0], tail[1]);
#pragma unroll
            for (int e = 0; e < EIGHTS; e++)
                mma_16x8x16<__nv_bfloat16>(dots[j][e], {tail[0].x, tail[1].x, tail[0].y, tail[1].y},
                                           q[e].tail_rest[0], q[e].tail_rest[1]);
        }
    }

    DEVICE static float2 value_scales(uint32_t rows, int token, int column) {
        return {scale_in(rows + row_of(token) * PITCH, column / 128),
                scale_in(rows + row_of(token + 1) * PITCH, column / 128)};
    }
};

} // namespace mla

#endif
