// The mxfp4 cache for the narrow kernel, on chips that lack the wgmma of mla/mxfp4/. formats.cuh
// has the terms. A *block* is 32 codes with one scale.
//
//   Keys    Each block has an f16 product of its own, which is scaled in fp32.
//   Values  They are bf16, which has the range of the scales, so each is exact. A bf16 weight is
//           too coarse for f16 results, so there it is the sum of two.
#ifndef DECODED_KERNELS_CUDA_MLA_NARROW_MXFP4_CUH
#define DECODED_KERNELS_CUDA_MLA_NARROW_MXFP4_CUH

#include "kernels/cuda/mla/narrow/formats.cuh"
#include "kernels/cuda/mla/row_scales.cuh"

namespace mla {

struct Mxfp4Rows : FormatDefaults {
    using Half = __nv_bfloat16;
    using Scales = RowScales;
    static constexpr int TERMS = 2;
    // The scales follow a row's codes, as bf16. An odd multiple of 16 bytes suits ldmatrix.
    static constexpr int ROW_BYTES = MLA_KEY / 2, PITCH = 336, TILE = 64, STAGES = 3;
    static constexpr int BLOCK_BYTES = 16, TAIL_AT = MLA_VALUE / 2;

    struct Stage {
        char rows[TILE][PITCH];
    };
    // Of each of the warp's two blocks: four codes of two tokens, and those tokens' scales.
    using Values = uint2[TILE / 8][2];

    DEVICE static void store_scales(char *row, const Scales &scales) {
#pragma unroll
        for (int i = 0; i <= RowScales::WORDS; i++) {
            const uint32_t four = i < RowScales::WORDS ? scales.word(i) : scales.tail();
            reinterpret_cast<uint2 *>(row + ROW_BYTES)[i] = {widen_scales(four, 0x4140),
                                                             widen_scales(four, 0x4342)};
        }
    }

    DEVICE static void arrange(Query &q) {
        if (!HAS_E2M1) pair_as_codes(q);
    }

    DEVICE static void pair_as_codes(Query &q) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t(&first)[4] = q.step[i / 2 * 2], (&second)[4] = q.step[i / 2 * 2 + 1];
            const int h = i % 2;
            const uint4 run = pair_as_e2m1({first[h], first[h + 2], second[h], second[h + 2]});
            first[h] = run.x, first[h + 2] = run.y, second[h] = run.z, second[h + 2] = run.w;
        }
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint4 tail = pair_as_e2m1({q.step[8][h], 0, q.step[8][h + 2], 0});
            q.step[8][h] = tail.x, q.step[8][h + 2] = tail.y;
        }
    }

    DEVICE static void score(const Stage &stage, const Lane &at, const Query &q,
                             float (&scores)[TILE / 16][4]) {
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            const auto row = [&](int token) {
                return shared_address(stage.rows[TILE / 2 * at.half + row_of(token)]) +
                       8 * j * PITCH;
            };
            uint32_t codes[4];
            load_matrices(codes, row(at.lane % 8) + (4 * at.quarter + at.lane / 8) * BLOCK_BYTES);
            uint2 scales[2];
            uint32_t tail_scales[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t first = row(2 * at.t + i) + ROW_BYTES;
                scales[i] = load_shared_8(first + 8 * at.quarter);
                tail_scales[i] = load_shared_2(first + 32 + at.quarter / 2 * 2);
            }
#pragma unroll
            for (int run = 0; run < 4; run++) {
                const uint4 key = widen_key(codes[run]);
                float dots[4] = {};
                mma_16x8x16<__half>(dots, q.step[2 * run], key.x, key.y);
                mma_16x8x16<__half>(dots, q.step[2 * run + 1], key.z, key.w);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float2 two =
                        unpack_pair<Half>(run < 2 ? scales[i % 2].x : scales[i % 2].y);
                    scores[j][i] += dots[i] * (run % 2 ? two.y : two.x);
                }
            }
            const uint32_t four = load_shared_2(row(at.g) + TAIL_AT + tail_start(at) / 2);
            const uint4 key = widen_key(HAS_E2M1 ? four : __byte_perm(four, 0, 0x4140));
            float dots[4] = {};
            mma_16x8x16<__half>(dots, q.step[8], key.x, key.y);
#pragma unroll
            for (int i = 0; i < 4; i++)
                scores[j][i] += dots[i] * unpack_pair<Half>(tail_scales[i % 2]).x;
        }
    }
    static constexpr float KEY_GAIN = HAS_E2M1 ? 1 : 1 << -E2M1_AS_F16_EXPONENT;

    DEVICE static void load_values(const Stage &stage, const Lane &at, Values &raw) {
        const uint32_t codes_at =
            shared_address(&stage.rows[at.lane / 16 * 8 + row_of(at.lane % 8)]
                                      [(2 * at.warp + at.lane / 8 % 2) * BLOCK_BYTES]);
        const auto scales_at = [&](int token) {
            return shared_address(&stage.rows[row_of(token)][ROW_BYTES + 4 * at.warp]);
        };
#pragma unroll
        for (int j = 0; j < TILE / 8; j += 2) {
            uint32_t codes[4];
            load_transposed_matrices(codes, codes_at + 8 * j * PITCH);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t even = load_shared_4(scales_at(2 * at.t) + 8 * (j + i) * PITCH);
                const uint32_t odd = load_shared_4(scales_at(2 * at.t + 1) + 8 * (j + i) * PITCH);
                raw[j + i][0] = {codes[2 * i], __byte_perm(even, odd, 0x5410)};
                raw[j + i][1] = {codes[2 * i + 1], __byte_perm(even, odd, 0x7632)};
            }
        }
    }

    DEVICE static void widen(const uint2 (&raw)[2], uint32_t (&pairs)[8]) {
        constexpr uint32_t TWO_TO_126 = 0x7e807e80;
#pragma unroll
        for (int block = 0; block < 2; block++) {
            const uint4 tiny = e2m1x8_to_bf16(raw[block].x);
            const uint32_t words[] = {tiny.x, tiny.y, tiny.z, tiny.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[4 * block + i] =
                    multiply_pairs<Half>(multiply_pairs<Half>(words[i], TWO_TO_126), raw[block].y);
        }
    }

    DEVICE static int result_column(const Lane &at, int run) { return 32 * run + 8 * at.t; }
    DEVICE static float result(const float (&sums)[8][4], int h, int run, int i) {
        return sums[4 * run + i % 4][2 * h + i / 4];
    }

  private:
    DEVICE static uint4 widen_key(uint32_t codes) {
        return HAS_E2M1 ? convert_e2m1x8(codes) : e2m1x8_to_f16(codes);
    }

    // Two of the four bytes. Code 0 is a subnormal, and 255 is NaN: both set the top mantissa bit.
    DEVICE static uint32_t widen_scales(uint32_t four, int selector) {
        const uint32_t two = __byte_perm(four, 0, selector);
        const uint32_t ordinary = ((two + 0x00010001) & 0x00fe00fe) + 0x00fe00fe;
        return two << 7 | (~ordinary >> 2 & 0x00400040);
    }
};

} // namespace mla

#endif
