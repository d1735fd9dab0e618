/* The narrow number formats, one value at a time, for host and device code.
 *
 * Widening is exact. Narrowing rounds to nearest, ties to even, and keeps NaN where the format has
 * one. bf16 and f16 overflow to infinity; e4m3 and e2m1, which have none, saturate. */
#ifndef DECODED_PROTO_FORMATS_H
#define DECODED_PROTO_FORMATS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define FORMAT_FUNCTION __host__ __device__ static inline
#else
#define FORMAT_FUNCTION static inline
#endif

#define F16_MAX 65504.0f
#define E4M3_MAX 448.0f
#define E2M1_MAX 6.0f

FORMAT_FUNCTION uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

FORMAT_FUNCTION float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A positive number that sorts as the value does. NaN is the largest, and the two zeros are equal.
 */
FORMAT_FUNCTION uint32_t float_to_rank(float value) {
    const uint32_t bits = float_to_bits(value + 0.0f);
    if (isnan(value)) return UINT32_MAX;
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* The f32 bits of a sign-less code. Exponent 0 is read as exponent 1 less its implied bit, which
 * makes subnormals exact with no branch, so that loops over this can be vectorised. */
FORMAT_FUNCTION uint32_t widen_magnitude(uint32_t code, int mantissa_bits, int bias) {
    const uint32_t least_normal = (uint32_t)(128 - bias) << 23;
    const uint32_t subnormal = (code >> mantissa_bits) == 0;
    const uint32_t bits = (code << (23 - mantissa_bits)) + least_normal - ((1 - subnormal) << 23);
    return float_to_bits(bits_to_float(bits) - bits_to_float(least_normal & (0 - subnormal)));
}

/* The sign-less code nearest to a magnitude that is not NaN and is within the format's range. */
FORMAT_FUNCTION uint32_t narrow_magnitude(float magnitude, int mantissa_bits, int bias) {
    const int dropped = 23 - mantissa_bits;
    const uint32_t bits = float_to_bits(magnitude);
    if (bits < (uint32_t)(128 - bias) << 23) {
        /* The last bit of this sum is worth one subnormal step, so the addition itself rounds. */
        const uint32_t carrier = (uint32_t)(128 - bias + dropped) << 23;
        return float_to_bits(magnitude + bits_to_float(carrier)) - carrier;
    }
    const uint32_t rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    return (rounded - ((uint32_t)(127 - bias) << 23)) >> dropped;
}

FORMAT_FUNCTION float bf16_to_float(uint16_t code) { return bits_to_float((uint32_t)code << 16); }

FORMAT_FUNCTION uint16_t float_to_bf16(float value) {
    const uint32_t bits = float_to_bits(value);
    if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FORMAT_FUNCTION float f16_to_float(uint16_t code) {
    const uint32_t magnitude = code & 0x7FFFu, sign = (code & 0x8000u) << 16;
    const uint32_t not_finite = magnitude >= 0x7C00 ? 0x7F800000 : 0;
    return bits_to_float(sign | not_finite | widen_magnitude(magnitude, 10, 15));
}

FORMAT_FUNCTION uint16_t float_to_f16(float value) {
    const uint32_t sign = float_to_bits(value) >> 16 & 0x8000;
    if (isnan(value)) return (uint16_t)(sign | 0x7E00);
    if (fabsf(value) >= 65536.0f) return (uint16_t)(sign | 0x7C00);
    return (uint16_t)(sign | narrow_magnitude(fabsf(value), 10, 15));
}

/* OCP e4m3fn. */
FORMAT_FUNCTION float e4m3_to_float(uint8_t code) {
    const uint32_t magnitude = code & 0x7Fu, sign = (code & 0x80u) << 24;
    const uint32_t not_a_number = magnitude == 0x7F ? 0x7FC00000 : 0;
    return bits_to_float(sign | not_a_number | widen_magnitude(magnitude, 3, 7));
}

FORMAT_FUNCTION uint8_t float_to_e4m3(float value) {
    if (isnan(value)) return 0x7F;
    const float magnitude = fabsf(value) < E4M3_MAX ? fabsf(value) : E4M3_MAX;
    return (uint8_t)((float_to_bits(value) >> 24 & 0x80) | narrow_magnitude(magnitude, 3, 7));
}

/* Of the low nibble. */
FORMAT_FUNCTION float e2m1_to_float(uint8_t code) {
    static const float values[16] = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                     -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};
    return values[code & 15];
}

/* NaN gives 0. */
FORMAT_FUNCTION uint8_t float_to_e2m1(float value) {
    if (isnan(value)) return 0;
    const float magnitude = fabsf(value) < E2M1_MAX ? fabsf(value) : E2M1_MAX;
    return (uint8_t)((float_to_bits(value) >> 28 & 8) | narrow_magnitude(magnitude, 1, 1));
}

FORMAT_FUNCTION float e8m0_to_float(uint8_t code) {
    if (code == 0xFF) return NAN;
    return code == 0 ? 0x1p-127f : bits_to_float((uint32_t)code << 23);
}

#endif
