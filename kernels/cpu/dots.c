/* The loops of dots.h for any processor, and the choice among the versions. */
#include "kernels/cpu/lanes.h"
#include "proto/formats.h"

#include <pthread.h>

float e4m3_values[256];

#define multiply_add(a, b, c) ((a) * (b) + (c))

INLINE void add_totals(float *sums, const lanes *four) {
    for (int r = 0; r < DOT_ROWS; r++) {
        const lanes s = four[r];
        sums[r] += ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]));
    }
}

INLINE lane_pair widen_pair(dcd_dtype dtype, const char *codes, float scale) {
    const uint8_t *bytes = (const uint8_t *)codes;
    float values[16];
    for (int i = 0; i < 16; i++) {
        if (dtype == DCD_F32) values[i] = ((const float *)codes)[i];
        if (dtype == DCD_BF16) values[i] = bf16_to_float(((const uint16_t *)codes)[i]);
        if (dtype == DCD_F16) values[i] = f16_to_float(((const uint16_t *)codes)[i]);
        if (dtype == DCD_E4M3) values[i] = e4m3_values[bytes[i]] * scale;
        if (dtype == DCD_E2M1) values[i] = e2m1_to_float(bytes[i / 2] >> i % 2 * 4) * scale;
    }
    return (lane_pair){*(const lanes *)values, *(const lanes *)(values + 8)};
}

#include "kernels/cpu/dots_body.h"

const dot_functions plain_dots = {widen, multiply};

static const dot_functions *best = &plain_dots;

static void choose(void) {
    for (int code = 0; code < 256; code++) e4m3_values[code] = e4m3_to_float((uint8_t)code);
#ifdef __x86_64__
    /* Every processor with these has F16C too. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = &avx2_dots;
#endif
}

const dot_functions *best_dots(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return best;
}
