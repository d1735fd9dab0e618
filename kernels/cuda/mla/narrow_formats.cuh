// The cache formats as the narrow kernel sees them: how a tile lies in shared memory, and how its
// bytes become the B operands of mma.m16n8k16. Lane = 4 g + t.
//
// A dot product does not care about the order of its terms, nor an output about the order of its
// columns. So each thread takes whatever bytes it can load widely and without bank conflicts, and
// the format says where the query's matching values lie and where the results belong.
//
//   Keys    A warp takes half of the tile and a quarter of a row: values 128 quarter .. + 127,
//           and 16 of the last 64, the *tail*. A thread holds token g of each group of eight:
//           four *runs* of eight adjacent values, and four values of the tail. Nine mma steps.
//   Values  A warp takes 64 columns of all tokens. A thread holds eight columns of tokens 2 t and
//           2 t + 1 of each group, a pair of tokens to a register.
#ifndef DECODED_KERNELS_CUDA_MLA_NARROW_FORMATS_CUH
#define DECODED_KERNELS_CUDA_MLA_NARROW_FORMATS_CUH

#include "kernels/cuda/ptx.cuh"
#include "proto/args.h"

namespace mla {

constexpr int KEY_STEPS = 9;

struct Lane {
    int warp, lane, g, t, quarter, half;

    DEVICE Lane(int warp_, int lane_)
        : warp(warp_), lane(lane_), g(lane / 4), t(lane % 4), quarter(warp % 4), half(warp / 4) {}
};

// A thread's values of query rows g and g + 8, as A operands.
struct Query {
    uint32_t step[KEY_STEPS][4];
    uint32_t tail_rest[4]; // fp8_ds only: what the tail lost by rounding to bf16
};

// Rows lie an odd multiple of 32 bytes apart. In this order within each eight, both the key loads
// and the value loads miss each other's banks.
DEVICE int row_of(int token) {
    const int odd = token & 1;
    return (token & ~7) + odd * 4 + ((token >> 1 & 3) ^ odd * 2);
}

// What a format has unless it says otherwise.
struct FormatDefaults {
    using Half = __half;                   // the operands' type
    static constexpr bool WIDENED = true;  // the query's type is not the cache's
    static constexpr int SCALE_BLOCKS = 0; // row scales that a warp's 64 columns span
    static constexpr bool SCALE_TENSOR = false;
    static constexpr float UNIT = 1; // what the widened values must be multiplied by

    DEVICE static int run_start(const Lane &at, int run) { return 32 * run + 8 * at.t; }
    DEVICE static int tail_start(const Lane &at) { return 16 * at.quarter + 4 * at.t; }
    DEVICE static void arrange(Query &) {}

    // A thread's results for row g + 8 h are two runs of eight columns.
    DEVICE static int result_column(const Lane &at, int run) { return 16 * at.t + 8 * run; }
    DEVICE static float result(const float (&sums)[8][4], int h, int run, int i) {
        return sums[i][2 * h + run];
    }
};

// ---- bf16 and f16 ----

template <class Type> struct Plain : FormatDefaults {
    using Half = Type;
    static constexpr bool WIDENED = false;
    static constexpr int ROW_BYTES = 2 * MLA_KEY, PITCH = 1184, TILE = 32, STAGES = 2;

    struct Stage {
        char rows[TILE][PITCH];
    };
    using Values = uint4[TILE / 8][2];

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
        const uint32_t first = shared_address(stage.rows[TILE / 2 * at.half + row_of(at.g)]);
#pragma unroll
        for (int run = 0; run < 4; run++) {
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                const int value = 128 * at.quarter + run_start(at, run);
                const uint4 key = load_shared_16(first + 8 * j * PITCH + 2 * value);
                mma_16x8x16<Half>(scores[j], q.step[2 * run], key.x, key.y);
                mma_16x8x16<Half>(scores[j], q.step[2 * run + 1], key.z, key.w);
            }
        }
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            const uint2 key =
                load_shared_8(first + 8 * j * PITCH + 2 * (MLA_VALUE + tail_start(at)));
            mma_16x8x16<Half>(scores[j], q.step[8], key.x, key.y);
        }
    }

    DEVICE static void load_values(const Stage &stage, const Lane &at, Values &raw) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t first =
                shared_address(&stage.rows[row_of(2 * at.t + i)][128 * at.warp + 16 * at.g]);
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) raw[j][i] = load_shared_16(first + 8 * j * PITCH);
        }
    }

    DEVICE static void widen(const uint4 (&raw)[2], uint32_t (&pairs)[8]) {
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
    static constexpr int PITCH = ROW_PITCH, TILE = 64, STAGES = 2;

    struct Stage {
        char rows[TILE][PITCH];
    };
    using Values = uint2[TILE / 8][2];

    DEVICE static int run_start(const Lane &at, int run) {
        return run / 2 * 64 + 16 * at.t + run % 2 * 8;
    }

    DEVICE static uint32_t key_row(const Stage &stage, const Lane &at, int group) {
        return shared_address(stage.rows[TILE / 2 * at.half + row_of(at.g)]) + 8 * group * PITCH;
    }

    DEVICE static void score_step(float (&scores)[4], const uint32_t (&q)[4], uint32_t codes) {
        const uint2 key = e4m3x4_to_f16(codes);
        mma_16x8x16<__half>(scores, q, key.x, key.y);
    }

    DEVICE static void score_runs(const Stage &stage, const Lane &at, const Query &q,
                                  float (&scores)[TILE / 16][4]) {
#pragma unroll
        for (int run = 0; run < 4; run += 2) {
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                const uint4 codes =
                    load_shared_16(key_row(stage, at, j) + 128 * at.quarter + run_start(at, run));
                score_step(scores[j], q.step[2 * run], codes.x);
                score_step(scores[j], q.step[2 * run + 1], codes.y);
                score_step(scores[j], q.step[2 * run + 2], codes.z);
                score_step(scores[j], q.step[2 * run + 3], codes.w);
            }
        }
    }

    // Swapping g's two low bits makes each store of results fill whole 32-byte sectors.
    DEVICE static int column_of(int g) { return 8 * ((g & 4) | (g & 1) << 1 | (g >> 1 & 1)); }
    DEVICE static int result_column(const Lane &at, int run) { return column_of(2 * at.t + run); }

    DEVICE static void load_values(const Stage &stage, const Lane &at, Values &raw) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t first =
                shared_address(&stage.rows[row_of(2 * at.t + i)][64 * at.warp + column_of(at.g)]);
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) raw[j][i] = load_shared_8(first + 8 * j * PITCH);
        }
    }

    DEVICE static void widen(const uint2 (&raw)[2], uint32_t (&pairs)[8]) {
#pragma unroll
        for (int c = 0; c < 8; c += 2) {
            const uint32_t even = c < 4 ? raw[0].x : raw[0].y, odd = c < 4 ? raw[1].x : raw[1].y;
            const uint2 wide = e4m3x4_to_f16(__byte_perm(even, odd, c % 4 ? 0x7362 : 0x5140));
            pairs[c] = wide.x;
            pairs[c + 1] = wide.y;
        }
    }
};

struct Fp8 : E4m3Rows<608> {
    static constexpr int ROW_BYTES = MLA_KEY;

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
        score_runs(stage, at, q, scores);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++)
            score_step(scores[j], q.step[8],
                       load_shared_4(key_row(stage, at, j) + MLA_VALUE + tail_start(at)));
    }
};

// The two tokens, 2 i and 2 i + 1, whose row scales a lane holds; and the lane that holds those of
// pair t of a group of eight. In this order a thread's key scales are adjacent.
DEVICE int scale_pair_of(int lane) { return (lane & 16) + lane % 4 * 4 + lane / 4 % 4; }
DEVICE int scale_lane_of(int group, int t) { return group / 4 * 16 + 4 * t + group % 4; }

// A warp's quarter of the key is one scale's 128 values, so its sums are scaled in fp32.
struct Fp8Ds : E4m3Rows<672> {
    static constexpr int ROW_BYTES = MLA_FP8_DS_BYTES, SCALE_BLOCKS = 1;
    static constexpr int SCALES_AT = MLA_VALUE, TAIL_AT = MLA_VALUE + 16;

    DEVICE static float scale_of(const Stage &stage, int token, int block) {
        return reinterpret_cast<const float *>(stage.rows[row_of(token)] + SCALES_AT)[block];
    }

    // The tail of the keys is bf16. Two bf16 values hold an f16 exactly.
    DEVICE static void arrange(Query &q) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 exact = unpack_pair<__half>(q.step[8][i]);
            q.step[8][i] = pack_pair<__nv_bfloat16>(exact.x, exact.y);
            const float2 rounded = unpack_pair<__nv_bfloat16>(q.step[8][i]);
            q.tail_rest[i] = pack_pair<__nv_bfloat16>(exact.x - rounded.x, exact.y - rounded.y);
        }
    }

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
        score_runs(stage, at, q, scores);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            const int token = TILE / 2 * at.half + 8 * j + 2 * at.t;
#pragma unroll
            for (int i = 0; i < 4; i++) scores[j][i] *= scale_of(stage, token + i % 2, at.quarter);
            const uint2 key = load_shared_8(key_row(stage, at, j) + TAIL_AT + 2 * tail_start(at));
            mma_16x8x16<__nv_bfloat16>(scores[j], q.step[8], key.x, key.y);
            mma_16x8x16<__nv_bfloat16>(scores[j], q.tail_rest, key.x, key.y);
        }
    }

    DEVICE static float2 value_scales(const Stage &stage, const Lane &at, int) {
        const int token = 2 * scale_pair_of(at.lane);
        return {scale_of(stage, token, at.warp / 2), scale_of(stage, token + 1, at.warp / 2)};
    }
};

// ---- mxfp4 ----

// Nibbles i and i + 4 as the f16 pair i, each 2^-14 times its value. Exact: e2m1's exponent and
// mantissa become the low exponent bits and the top mantissa bit of an f16, subnormal where e2m1
// is. One select lines up the signs and magnitudes of two codes in each half of the word.
DEVICE uint4 e2m1x8_to_f16(uint32_t codes) {
    constexpr uint32_t SIGNS = 0x80808080, KEEP = 0x8e008e00;
    const uint32_t even = select_bits<SIGNS>(codes << 4, codes << 1);
    const uint32_t odd = select_bits<SIGNS>(codes, codes >> 3);
    return {even << 8 & KEEP, odd << 8 & KEEP, even & KEEP, odd & KEEP};
}

// Each run of the keys is one scale's 32 values across the four t, so its sums are scaled in fp32.
struct Mxfp4 : FormatDefaults {
    static constexpr int ROW_BYTES = MLA_MXFP4_BYTES, PITCH = 304, TILE = 64, STAGES = 3;
    static constexpr int SCALE_BLOCKS = 2;
    static constexpr bool SCALE_TENSOR = true;
    static constexpr float UNIT = 1 << 14;

    struct Stage {
        char rows[TILE][PITCH];
        float scales[MLA_MXFP4_SCALES][TILE]; // in the order of scale_slot
    };
    using Values = uint32_t[TILE / 8][2];

    DEVICE static int scale_slot(int token) {
        return 2 * scale_lane_of(token / 8, token / 2 % 4) + token % 2;
    }

    DEVICE static int tail_start(const Lane &at) {
        return at.quarter / 2 * 32 + 8 * at.t + at.quarter % 2 * 4;
    }

    // Pairs the query's values as e2m1x8_to_f16 pairs the key's.
    DEVICE static void arrange(Query &q) {
        const auto interleave = [](uint32_t a, uint32_t b, uint32_t &lows, uint32_t &highs) {
            lows = __byte_perm(a, b, 0x5410);
            highs = __byte_perm(a, b, 0x7632);
        };
        const Query old = q;
#pragma unroll
        for (int h = 0; h < 2; h++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                interleave(old.step[i & ~1][h + i % 2 * 2], old.step[i | 1][h + i % 2 * 2],
                           q.step[i][h], q.step[i][h + 2]);
            interleave(old.step[8][h], old.step[8][h + 2], q.step[8][h], q.step[8][h + 2]);
        }
    }

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
        const int first = TILE / 2 * at.half;
#pragma unroll
        for (int run = 0; run < 5; run++) {
            const int block = run < 4 ? 4 * at.quarter + run : 16 + at.quarter / 2;
            uint32_t codes[4];
            load_matrices(codes, shared_address(&stage.rows[first + row_of(at.lane)][16 * block]));
            const auto *scales =
                reinterpret_cast<const float4 *>(&stage.scales[block][first + 8 * at.t]);
            const float4 low = scales[0], high = scales[1];
            const float scale[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float sums[4] = {};
                if (run < 4) {
                    const uint4 key = e2m1x8_to_f16(codes[j]);
                    mma_16x8x16<__half>(sums, q.step[2 * run], key.x, key.y);
                    mma_16x8x16<__half>(sums, q.step[2 * run + 1], key.z, key.w);
                } else {
                    const uint32_t spread = at.quarter % 2 ? 0x3322 : 0x1100;
                    const uint4 key = e2m1x8_to_f16(__byte_perm(codes[j], 0, spread));
                    mma_16x8x16<__half>(sums, q.step[8], key.x, key.y);
                }
#pragma unroll
                for (int i = 0; i < 4; i++) scores[j][i] += sums[i] * scale[2 * j + i % 2];
            }
        }
    }

    // Transposing 16-bit units leaves a thread four columns of each of the warp's two blocks.
    DEVICE static void load_values(const Stage &stage, const Lane &at, Values &raw) {
        const uint32_t first =
            shared_address(&stage.rows[row_of(at.lane % 16)][32 * at.warp + at.lane / 16 * 16]);
#pragma unroll
        for (int j = 0; j < TILE / 8; j += 2) {
            uint32_t codes[4];
            load_matrices_transposed(codes, first + 8 * j * PITCH);
#pragma unroll
            for (int i = 0; i < 4; i++) raw[j + i % 2][i / 2] = codes[i];
        }
    }

    DEVICE static void widen(const uint32_t (&raw)[2], uint32_t (&pairs)[8]) {
#pragma unroll
        for (int block = 0; block < 2; block++) {
            const uint4 wide = e2m1x8_to_f16(raw[block]);
            pairs[4 * block] = wide.x;
            pairs[4 * block + 1] = wide.y;
            pairs[4 * block + 2] = wide.z;
            pairs[4 * block + 3] = wide.w;
        }
    }

    DEVICE static float2 value_scales(const Stage &stage, const Lane &at, int block) {
        return reinterpret_cast<const float2 *>(stage.scales[2 * at.warp + block])[at.lane];
    }

    DEVICE static int result_column(const Lane &at, int run) { return 32 * run + 8 * at.t; }
    DEVICE static float result(const float (&sums)[8][4], int h, int run, int i) {
        return sums[4 * run + i % 4][2 * h + i / 4];
    }
};

} // namespace mla

#endif
