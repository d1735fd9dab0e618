/* Random tensor contents as a pure function of a word's position, so that any number of host or
 * device threads fill a tensor with the same bits. */
#ifndef DECODED_BENCH_FILL_H
#define DECODED_BENCH_FILL_H

#include "proto/ops/args.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define FILL_FUNCTION static inline __attribute__((host, device))
#else
#define FILL_FUNCTION static inline
#endif

typedef enum fill_kind {
    FILL_POISON, /* NaN in every float format */
    FILL_BYTES,  /* every byte from `low` to `high` */
    FILL_E4M3,   /* every code but NaN */
    FILL_BF16,   /* uniform from `low` to `high` */
    FILL_F32,    /* likewise */
    FILL_FP8_DS, /* dense rows of that cache format */
} fill_kind;

typedef struct fill_spec {
    fill_kind kind;
    float low, high;
} fill_spec;

/* SplitMix64's output function. */
FILL_FUNCTION uint32_t random_bits(uint64_t position) {
    uint64_t bits = (position + 1) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
    return (uint32_t)(bits >> 32);
}

/* From the low 16 of `bits`. */
FILL_FUNCTION uint32_t uniform_f32(uint32_t bits, float low, float high) {
    union {
        float value;
        uint32_t bits;
    } number;
    number.value = low + (high - low) * ((float)(bits & 0xFFFF) + 0.5F) / 65536;
    return number.bits;
}

FILL_FUNCTION uint32_t uniform_bf16_pair(uint32_t bits, float low, float high) {
    return uniform_f32(bits, low, high) >> 16 | (uniform_f32(bits >> 16, low, high) & 0xFFFF0000);
}

FILL_FUNCTION uint32_t uniform_bytes(uint32_t bits, uint32_t low, uint32_t high) {
    uint32_t word = 0;
    for (int shift = 0; shift < 32; shift += 8)
        word |= (low + ((bits >> shift & 0xFF) * (high - low + 1) >> 8)) << shift;
    return word;
}

FILL_FUNCTION uint32_t finite_e4m3(uint32_t bits) {
    /* Adding 1 carries into bit 7 only in a NaN's byte, which then loses its lowest bit. */
    const uint32_t nans = ((bits & 0x7F7F7F7F) + 0x01010101) & 0x80808080;
    return bits ^ nans >> 7;
}

FILL_FUNCTION uint32_t fp8_ds_word(uint32_t bits, uint64_t position) {
    const uint64_t byte = position % (MLA_FP8_DS_BYTES / 4) * 4;
    if (byte < MLA_VALUE) return finite_e4m3(bits);
    if (byte < MLA_VALUE + 16) return uniform_f32(bits, 0.005F, 0.02F);
    return uniform_bf16_pair(bits, -2, 2);
}

FILL_FUNCTION uint32_t fill_word(fill_spec spec, uint32_t seed, uint64_t position) {
    const uint32_t bits = random_bits(((uint64_t)seed << 40) + position);
    switch (spec.kind) {
    case FILL_BYTES:
        return uniform_bytes(bits, (uint32_t)spec.low, (uint32_t)spec.high);
    case FILL_E4M3:
        return finite_e4m3(bits);
    case FILL_BF16:
        return uniform_bf16_pair(bits, spec.low, spec.high);
    case FILL_F32:
        return uniform_f32(bits, spec.low, spec.high);
    case FILL_FP8_DS:
        return fp8_ds_word(bits, position);
    default:
        return UINT32_MAX;
    }
}

#endif
