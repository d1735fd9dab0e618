// NVIDIA's instructions that compute: tensor-core products, pairs of 16-bit values, and conversions
// between number formats. Where a chip lacks one (target.cuh), shifts and masks do the same.
//
// `Half` is __half or __nv_bfloat16.
#ifndef DECODED_KERNELS_CUDA_ARITHMETIC_CUH
#define DECODED_KERNELS_CUDA_ARITHMETIC_CUH

#include "kernels/cuda/target.cuh"
#include "proto/formats.h"

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

template <class Half> constexpr bool IS_BF16 = std::is_same_v<Half, __nv_bfloat16>;

// c (16 x 8) += a (16 x 16) b (16 x 8)
template <class Half>
DEVICE void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (IS_BF16<Half>)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two values in one word, rounded to nearest even.
template <class Half> DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    if constexpr (IS_BF16<Half>)
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

template <class Half> DEVICE float2 unpack_pair(uint32_t pair) {
    if constexpr (IS_BF16<Half>)
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    else
        return __half22float2(*reinterpret_cast<const __half2 *>(&pair));
}

DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
    uint32_t product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

template <class Half> DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    const Half2 product =
        __hmul2(*reinterpret_cast<const Half2 *>(&a), *reinterpret_cast<const Half2 *>(&b));
    return *reinterpret_cast<const uint32_t *>(&product);
}

template <class Half> DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    const Half2 sum =
        __hfma2(*reinterpret_cast<const Half2 *>(&a), *reinterpret_cast<const Half2 *>(&b),
                *reinterpret_cast<const Half2 *>(&c));
    return *reinterpret_cast<const uint32_t *>(&sum);
}

// Four e4m3 values as two pairs, with no conversion instruction: a code's bits become the low
// exponent bits and the top mantissa bits. An f16 is then 2^-8 times the value, and a bf16 2^-120
// times. NaN stands for 480.
constexpr float E4M3_BITS_F16_GAIN = 0x1p8f;
template <class Half> DEVICE uint2 e4m3x4_bits_as(uint32_t codes) {
    constexpr uint32_t SHIFT = IS_BF16<Half> ? 4 : 7, KEEP = 0x80008000 | 0x007f007f << SHIFT;
    uint32_t low, high; // each code with its sign in the byte above
    asm("prmt.b32 %0, %2, 0, 0x9180; prmt.b32 %1, %2, 0, 0xb3a2;"
        : "=&r"(low), "=&r"(high)
        : "r"(codes));
    return {low << SHIFT & KEEP, high << SHIFT & KEEP};
}

// The same at their own values. Times LARGE only 480 overflows, and zero times that is NaN.
template <class Half> DEVICE uint2 e4m3x4_by_bits(uint32_t codes) {
    constexpr uint32_t GAIN = IS_BF16<Half> ? 0x7b807b80 : 0x5c005c00;
    constexpr uint32_t LARGE = IS_BF16<Half> ? 0x7b107b10 : 0x58805880; // 1.125 times 2^119 or 2^7
    const auto restore = [](uint32_t small) {
        const uint32_t pair = multiply_pairs<Half>(small, GAIN);
        return multiply_add_pairs<Half>(multiply_pairs<Half>(pair, LARGE), 0, pair);
    };
    const uint2 small = e4m3x4_bits_as<Half>(codes);
    return {restore(small.x), restore(small.y)};
}

// Four e4m3 values as two f16 pairs, exactly.
DEVICE uint2 e4m3x4_to_f16(uint32_t codes) {
    if (!HAS_E4M3) return e4m3x4_by_bits<__half>(codes);
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
}

// Rounds to nearest even and saturates; NaN stays NaN.
DEVICE uint16_t pack_e4m3_pair(float low, float high) {
    if (!HAS_E4M3) return float_to_e4m3(low) | float_to_e4m3(high) << 8;
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
}

// The bits of `chosen` where MASK has ones, and of `other` elsewhere, in one instruction.
template <uint32_t MASK> DEVICE uint32_t select_bits(uint32_t chosen, uint32_t other) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(chosen), "r"(other), "n"(MASK));
    return bits;
}

// Nibbles i and i + 4 as the f16 pair i, each 2^E2M1_AS_F16_EXPONENT times its value. Exact: e2m1's
// exponent and mantissa become the low exponent bits and the top mantissa bit of an f16, subnormal
// where e2m1 is. One select lines up the signs and magnitudes of two codes in each half of the
// word.
constexpr int E2M1_AS_F16_EXPONENT = -14;
DEVICE uint4 e2m1x8_to_f16(uint32_t codes) {
    constexpr uint32_t SIGNS = 0x80808080, KEEP = 0x8e008e00;
    const uint32_t even = select_bits<SIGNS>(codes << 4, codes << 1);
    const uint32_t odd = select_bits<SIGNS>(codes, codes >> 3);
    return {even << 8 & KEEP, odd << 8 & KEEP, even & KEEP, odd & KEEP};
}

// Likewise as bf16 pairs, each 2^-126 times its value.
DEVICE uint4 e2m1x8_to_bf16(uint32_t codes) {
    constexpr uint32_t SIGNS = 0x88008800, KEEP = 0x81c081c0;
    const uint32_t low = select_bits<SIGNS>(codes << 8, codes << 2);
    const uint32_t high = select_bits<SIGNS>(codes, codes >> 6);
    return {low << 4 & KEEP, low & KEEP, high << 4 & KEEP, high & KEEP};
}

// Nibbles 2 i and 2 i + 1 as the f16 pair i, at their own values.
DEVICE uint4 convert_e2m1x8(uint32_t codes) {
    if (!HAS_E2M1) {
        constexpr uint32_t GAIN = 0x74007400; // 2^-E2M1_AS_F16_EXPONENT
        const uint4 small = e2m1x8_to_f16(codes);
        const auto pair = [](uint32_t even, uint32_t odd, int halves) {
            return multiply_f16_pairs(__byte_perm(even, odd, halves), GAIN);
        };
        return {pair(small.x, small.y, 0x5410), pair(small.z, small.w, 0x5410),
                pair(small.x, small.y, 0x7632), pair(small.z, small.w, 0x7632)};
    }
    uint4 pairs;
    asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
        "cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
        "cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d; }"
        : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
        : "r"(codes));
    return pairs;
}

// Eight 16-bit values, paired as e2m1x8_to_f16 pairs its own.
DEVICE uint4 pair_as_e2m1(uint4 eight) {
    constexpr int LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
    return {__byte_perm(eight.x, eight.z, LOW_HALVES), __byte_perm(eight.x, eight.z, HIGH_HALVES),
            __byte_perm(eight.y, eight.w, LOW_HALVES), __byte_perm(eight.y, eight.w, HIGH_HALVES)};
}

DEVICE float fast_reciprocal(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

// Flushes subnormal results to zero.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#endif
