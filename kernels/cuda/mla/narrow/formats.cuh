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
#include "proto/ops/args.h"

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

DEVICE int tail_start(const Lane &at) { return 16 * at.quarter + 4 * at.t; }

// What a format has unless it says otherwise.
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
template <int ROW_PITCH, int TILE_, int STAGES_> struct E4m3Rows : FormatDefaults {
    static constexpr int PITCH = ROW_PITCH, TILE = TILE_, STAGES = STAGES_;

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

    // A value is a key too, so a NaN that is lost here reaches the result through its score.
    static constexpr float VALUE_GAIN = HAS_E4M3 ? 1 : E4M3_BITS_F16_GAIN;
    DEVICE static void widen(const uint2 (&raw)[2], uint32_t (&pairs)[8]) {
#pragma unroll
        for (int c = 0; c < 8; c += 2) {
            const uint32_t even = c < 4 ? raw[0].x : raw[0].y, odd = c < 4 ? raw[1].x : raw[1].y;
            const uint32_t codes = __byte_perm(even, odd, c % 4 ? 0x7362 : 0x5140);
            const uint2 wide = HAS_E4M3 ? e4m3x4_to_f16(codes) : e4m3x4_bits_as<__half>(codes);
            pairs[c] = wide.x;
            pairs[c + 1] = wide.y;
        }
    }
};

template <int TILE, int STAGES> struct Fp8 : E4m3Rows<608, TILE, STAGES> {
    using Stage = typename E4m3Rows<608, TILE, STAGES>::Stage;
    static constexpr int ROW_BYTES = MLA_KEY;

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
        Fp8::score_runs(stage, at, q, scores);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++)
            Fp8::score_step(scores[j], q.step[8],
                            load_shared_4(Fp8::key_row(stage, at, j) + MLA_VALUE + tail_start(at)));
    }
};

// A warp's quarter of the key is one scale's 128 values, so its sums are scaled in fp32.
template <int TILE, int STAGES> struct Fp8Ds : E4m3Rows<672, TILE, STAGES> {
    using Stage = typename E4m3Rows<672, TILE, STAGES>::Stage;
    static constexpr int ROW_BYTES = MLA_FP8_DS_BYTES;
    static constexpr bool SCALED = true;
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
        Fp8Ds::score_runs(stage, at, q, scores);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            const int token = TILE / 2 * at.half + 8 * j + 2 * at.t;
#pragma unroll
            for (int i = 0; i < 4; i++) scores[j][i] *= scale_of(stage, token + i % 2, at.quarter);
            const uint2 key =
                load_shared_8(Fp8Ds::key_row(stage, at, j) + TAIL_AT + 2 * tail_start(at));
            mma_16x8x16<__nv_bfloat16>(scores[j], q.step[8], key.x, key.y);
            mma_16x8x16<__nv_bfloat16>(scores[j], q.tail_rest, key.x, key.y);
        }
    }

    DEVICE static float2 value_scales(const Stage &stage, const Lane &at) {
        const int token = TILE == 64 ? 2 * at.lane : 2 * at.lane % TILE;
        return {scale_of(stage, token, at.warp / 2), scale_of(stage, token + 1, at.warp / 2)};
    }
};

} // namespace mla

#endif
