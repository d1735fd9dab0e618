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
    static constexpr int ROW_BYTES = MLA_KEY / 2, PITCH = 336;
    static constexpr int BLOCK_BYTES = 16, TAIL_AT = MLA_VALUE / 2;

    // Eight codes of each of two tokens, and those tokens' scales.
    using Values = uint32_t[3];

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
        for (int run = 0; run < 4; run++) {
            uint32_t *own = &q.pair[4 * run];
            const uint4 paired = pair_as_e2m1({own[0], own[1], own[2], own[3]});
            own[0] = paired.x, own[1] = paired.y, own[2] = paired.z, own[3] = paired.w;
        }
        const uint4 tail = pair_as_e2m1({q.pair[16], 0, q.pair[17], 0});
        q.pair[16] = tail.x, q.pair[17] = tail.y;
    }

    template <int SIXTEENS, int EIGHTS>
    DEVICE static void score(uint32_t rows, const Lane &at, const Query (&q)[EIGHTS],
                             Dots<SIXTEENS, EIGHTS> &dots) {
#pragma unroll
        for (int j = 0; j < SIXTEENS; j++) {
            uint32_t codes[2][4], tail_codes[2];
            float scales[2][5];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const uint32_t group = rows + (16 * j + 8 * h) * PITCH;
                load_matrices(codes[h], group + row_of(at.lane % 8) * PITCH +
                                            (4 * at.quarter + at.lane / 8) * BLOCK_BYTES);
                const uint32_t own = group + row_of(at.g) * PITCH;
                const uint32_t four = load_shared_2(own + TAIL_AT + tail_start(at) / 2);
                tail_codes[h] = HAS_E2M1 ? four : __byte_perm(four, 0, 0x4140);
                const uint2 words = load_shared_8(own + ROW_BYTES + 8 * at.quarter);
                const float2 low = unpack_pair<Half>(words.x), high = unpack_pair<Half>(words.y);
                scales[h][0] = low.x, scales[h][1] = low.y;
                scales[h][2] = high.x, scales[h][3] = high.y;
                scales[h][4] =
                    unpack_pair<Half>(load_shared_2(own + ROW_BYTES + 32 + at.quarter / 2 * 2)).x;
            }
#pragma unroll
            for (int run = 0; run < 5; run++) { // the tail is half a run
                const uint4 upper = widen_key(run < 4 ? codes[0][run] : tail_codes[0]);
                const uint4 lower = widen_key(run < 4 ? codes[1][run] : tail_codes[1]);
                float block[EIGHTS][4] = {};
                add_step<__half>(block, q, 2 * run, {upper.x, upper.y}, {lower.x, lower.y});
                if (run < 4)
                    add_step<__half>(block, q, 2 * run + 1, {upper.z, upper.w}, {lower.z, lower.w});
#pragma unroll
                for (int i = 0; i < 4 * EIGHTS; i++)
                    dots[j][i / 4][i % 4] += block[i / 4][i % 4] * scales[i / 2 % 2][run];
            }
        }
    }
    static constexpr float KEY_GAIN = HAS_E2M1 ? 1 : 1 << -E2M1_AS_F16_EXPONENT;

    DEVICE static void load_values(uint32_t rows, const Lane &at, int column, Values &raw) {
        uint32_t scales[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t own = rows + row_of(2 * at.t + i) * PITCH;
            raw[i] = load_shared_4(own + column / 2);
            scales[i] = load_shared_2(own + ROW_BYTES + column / 32 * 2);
        }
        raw[2] = __byte_perm(scales[0], scales[1], 0x5410);
    }

    DEVICE static void widen(const Values &raw, uint32_t (&pairs)[8]) {
        constexpr uint32_t TWO_TO_126 = 0x7e807e80;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint4 tiny = e2m1x8_to_bf16(__byte_perm(raw[0], raw[1], half ? 0x7632 : 0x5410));
            const uint32_t words[] = {tiny.x, tiny.y, tiny.z, tiny.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[4 * half + i] =
                    multiply_pairs<Half>(multiply_pairs<Half>(words[i], TWO_TO_126), raw[2]);
        }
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
