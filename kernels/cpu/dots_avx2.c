/* The loops of dots.h with AVX2, FMA and F16C, which only this file is compiled for. */
#include "kernels/cpu/lanes.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define multiply_add _mm256_fmadd_ps

INLINE void add_totals(float *sums, const lanes *four) {
    const __m256 halves =
        _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
    _mm_storeu_ps(sums, _mm_loadu_ps(sums) +
                            (_mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1)));
}

INLINE __m128i load_16_bytes(const char *codes) {
    return _mm_loadu_si128((const __m128i_u *)codes);
}

INLINE lanes widen_bf16(const char *codes) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(codes)), 16));
}

/* A code's seven bits, in an f16, are 2^-8 of its value. All ones are NaN in both. */
INLINE lane_pair widen_e4m3(const char *codes, float scale) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(codes)), 7);
    const __m256i magnitude = _mm256_set1_epi16(0x3F80);
    const __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted) |
                           _mm256_cmpeq_epi16(shifted & magnitude, magnitude);
    return (lane_pair){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * (256 * scale),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * (256 * scale)};
}

/* Each lane looks its magnitude up, and takes its sign from the nibble. */
INLINE lanes widen_e2m1(const char *codes, __m256 magnitudes) {
    int32_t word;
    memcpy(&word, codes, sizeof word);
    const __m256i nibbles =
        _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    const __m256i signs = _mm256_slli_epi32(nibbles, 28) & _mm256_set1_epi32(INT32_MIN);
    return _mm256_xor_ps(_mm256_permutevar8x32_ps(magnitudes, nibbles), _mm256_castsi256_ps(signs));
}

INLINE lane_pair widen_pair(dcd_dtype dtype, const char *codes, float scale) {
    if (dtype == DCD_BF16) return (lane_pair){widen_bf16(codes), widen_bf16(codes + 16)};
    if (dtype == DCD_F16)
        return (lane_pair){_mm256_cvtph_ps(load_16_bytes(codes)),
                           _mm256_cvtph_ps(load_16_bytes(codes + 16))};
    if (dtype == DCD_E4M3) return widen_e4m3(codes, scale);
    if (dtype == DCD_F32) return (lane_pair){*(const lanes *)codes, *(const lanes *)(codes + 32)};
    const __m256 magnitudes = _mm256_setr_ps(0, 0.5f, 1, 1.5f, 2, 3, 4, 6) * scale;
    return (lane_pair){widen_e2m1(codes, magnitudes), widen_e2m1(codes + 4, magnitudes)};
}

#include "kernels/cpu/dots_body.h"

const dot_functions avx2_dots = {widen, multiply};
#endif
