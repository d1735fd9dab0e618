/* Random bits as a function of a seed and a number, for host and device code. docs/ops.md defines
 * them, so every back end draws the same. */
#ifndef DECODED_KERNELS_DRAWS_H
#define DECODED_KERNELS_DRAWS_H

#include "proto/formats.h"

/* The finaliser of SplitMix64. */
FORMAT_FUNCTION uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

FORMAT_FUNCTION uint64_t draw_bits(uint64_t seed, uint64_t number) {
    return scramble(scramble(seed) + (number + 1) * 0x9E3779B97F4A7C15U);
}

/* Between 0 and 1, and neither. */
FORMAT_FUNCTION float as_fraction(uint32_t bits) {
    const float fraction = fmaf((float)bits, 0x1p-32F, 0x1p-33F);
    return fraction < 1 ? fraction : 1 - 0x1p-24F;
}

/* From the low half, between -pi and pi. */
FORMAT_FUNCTION float draw_angle(uint64_t bits) {
    return (float)(int32_t)(uint32_t)bits * (3.14159265F * 0x1p-31F);
}

/* The finaliser of MurmurHash3. A GPU has no 64-bit multiplier, and every logit needs a draw. */
FORMAT_FUNCTION uint32_t scramble_32(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6BU;
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    return x ^ x >> 16;
}

FORMAT_FUNCTION float token_fraction(uint64_t key, uint32_t token) {
    return as_fraction(scramble_32(scramble_32(token + (uint32_t)key) ^ (uint32_t)(key >> 32)));
}

#endif
