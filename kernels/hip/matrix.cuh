// The matrix cores, and the conversions that feed them fp8 and fp4.
//
// Every product is 16 x 16. Lane l is in `line` l % 16 and `group` l / 16, and holds
//
//   of A   row `line`,     k = E * group ... + E - 1      E = 4 values of 16 bits, or 8 of fp8
//   of B   column `line`,  the same k
//   of D   column `line`,  rows 4 * group ... + 3
//
// so a D, packed to 16 bits, is the B of another product as it is, and its transpose is an A.
#ifndef DECODED_KERNELS_HIP_MATRIX_CUH
#define DECODED_KERNELS_HIP_MATRIX_CUH

#include "kernels/gpu/platform.cuh"

constexpr int LINES = 16, GROUPS = WARP_SIZE / LINES;

DEVICE int this_line() { return this_lane() % LINES; }
DEVICE int this_group() { return this_lane() / LINES; }

// Values 0 to 3, or 4 to 7, of eight.
DEVICE uint2 half_of(uint4 octet, int half) {
    return half ? uint2{octet.z, octet.w} : uint2{octet.x, octet.y};
}

// A B + sums
template <class Half> DEVICE f32x4 multiply_16(uint2 a, uint2 b, f32x4 sums) {
    if constexpr (IS_BF16<Half>)
        return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<i16x4>(a), bit_cast<i16x4>(b),
                                                         sums, 0, 0, 0);
    else
        return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<f16x4>(a), bit_cast<f16x4>(b), sums,
                                                     0, 0, 0);
}

template <class Half> DEVICE f32x4 multiply_16(uint4 a, uint4 b, f32x4 sums) {
    sums = multiply_16<Half>(half_of(a, 0), half_of(b, 0), sums);
    return multiply_16<Half>(half_of(a, 1), half_of(b, 1), sums);
}

template <class Half> DEVICE uint2 pack_exact(f32x4 values) {
    return {pack_exact_pair<Half>(values[0], values[1]),
            pack_exact_pair<Half>(values[2], values[3])};
}

// ---- fp8 ----
//
// gfx950 reads OCP e4m3, our format. gfx942 reads e4m3fnuz, whose bias is one more: the same bits
// are worth exactly half, but for 0x80, which is its NaN, and 0x7F and 0xFF, which are ours.

// What a value that the chip has read must be multiplied by.
DEVICE float fp8_unit() { return on_gfx950() ? 1 : 2; }
// The code that the chip reads as 1.
DEVICE uint32_t fp8_one() { return on_gfx950() ? 0x38 : 0x40; }

// Makes OCP codes fit for the chip, as terms of one dot product. On gfx942, -0 becomes 0, and a NaN
// anywhere makes the first code NaN. Adding to seven bits never carries into the next byte.
template <int COUNT> DEVICE void adapt_fp8(uint32_t (&words)[COUNT]) {
    if (on_gfx950()) return;
    constexpr uint32_t MAGNITUDES = 0x7F7F7F7F;
    uint32_t overflows = 0;
#pragma unroll
    for (uint32_t &word : words) {
        const uint32_t magnitudes = word & MAGNITUDES;
        overflows |= magnitudes + 0x01010101;
        word &= (magnitudes + MAGNITUDES) | MAGNITUDES;
    }
    if (overflows & ~MAGNITUDES) words[0] = 0x80;
}

// Four adapted codes, in 16 bits.
template <class Half = __nv_bfloat16> DEVICE uint2 widen_fp8(uint32_t codes) {
    const f32x2 low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
    const f32x2 high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true);
    return pack_exact<Half>(f32x4{low[0], low[1], high[0], high[1]});
}

// A B + sums, of adapted codes.
DEVICE f32x4 multiply_fp8(uint2 a, uint2 b, f32x4 sums) {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a), bit_cast<long>(b), sums, 0,
                                                      0, 0);
}

// ---- fp4 ----

// Turns e2m1 codes into their values times a scale. That is exact in both 16-bit formats for an
// e4m3 scale (two significant bits times four, from 2^-10 to 2688), and in bf16 for a power of two.
//
// gfx950 has an instruction, which is given a scale of 1 since it reads only the exponent. gfx942
// works out the eight magnitudes once and looks their high and low bytes up, four codes at a time.
template <class Half> class Fp4Scaler {
  public:
    DEVICE explicit Fp4Scaler(float scale_) : scale(scale_) {
        if (on_gfx950()) return;
        const uint2 small = pack_exact<Half>(f32x4{0, 0.5f, 1, 1.5f} * scale);
        const uint2 large = pack_exact<Half>(f32x4{2, 3, 4, 6} * scale);
        constexpr uint32_t EVEN = 0x06040200, ODD = 0x07050301;
        low_bytes = {pick_bytes(small.x, small.y, EVEN), pick_bytes(large.x, large.y, EVEN)};
        high_bytes = {pick_bytes(small.x, small.y, ODD), pick_bytes(large.x, large.y, ODD)};
    }

    // Eight codes, the first in the lowest nibble.
    DEVICE uint4 widen(uint32_t codes) const {
#if KNOWS_GFX950
        if (on_gfx950())
            return {convert<0>(codes), convert<1>(codes), convert<2>(codes), convert<3>(codes)};
#endif
        const uint2 first = look_up(pick_bytes(codes, codes >> 4, FIRST_PAIRS));
        const uint2 last = look_up(pick_bytes(codes, codes >> 4, LAST_PAIRS));
        return {first.x, first.y, last.x, last.y};
    }

  private:
    // These interleave the bytes of two words.
    static constexpr uint32_t FIRST_PAIRS = 0x05010400, LAST_PAIRS = 0x07030602;

    float scale;
    uint2 low_bytes = {}, high_bytes = {};

    // A code in the low nibble of each byte.
    DEVICE uint2 look_up(uint32_t codes) const {
        const uint32_t magnitudes = codes & 0x07070707, signs = codes << 4 & 0x80808080;
        const uint32_t low = pick_bytes(low_bytes.x, low_bytes.y, magnitudes);
        const uint32_t high = pick_bytes(high_bytes.x, high_bytes.y, magnitudes) ^ signs;
        return {pick_bytes(low, high, FIRST_PAIRS), pick_bytes(low, high, LAST_PAIRS)};
    }

#if KNOWS_GFX950
    template <int BYTE> DEVICE uint32_t convert(uint32_t codes) const {
        const f32x2 pair = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.0f, BYTE) * scale;
        return pack_exact_pair<Half>(pair[0], pair[1]);
    }
#endif
};

#endif
