/* Conversions are plain loops that the compiler vectorises. Sums use vector types, because it may
 * not reorder additions by itself. */
#include "kernels/cpu/rows.h"

#include "proto/formats.h"

/* A second copy for AVX2, chosen at start-up, which is before ThreadSanitizer can run any code. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* Four independent vectors hide the latency of an addition. */
enum { LANES = 8, CHAINS = 4, BLOCK = LANES * CHAINS };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

VECTORISED void load_row(float *restrict values, const char *restrict row, dcd_dtype dtype,
                         int count) {
    const uint16_t *codes = (const uint16_t *)row;
    if (dtype == DCD_BF16)
        for (int i = 0; i < count; i++) values[i] = bf16_to_float(codes[i]);
    else if (dtype == DCD_F16)
        for (int i = 0; i < count; i++) values[i] = f16_to_float(codes[i]);
    else
        memcpy(values, row, count * sizeof *values);
}

VECTORISED void store_row(char *restrict row, const float *restrict values, dcd_dtype dtype,
                          int count) {
    uint16_t *codes = (uint16_t *)row;
    if (dtype == DCD_BF16)
        for (int i = 0; i < count; i++) codes[i] = float_to_bf16(values[i]);
    else if (dtype == DCD_F16)
        for (int i = 0; i < count; i++) codes[i] = float_to_f16(values[i]);
    else
        memcpy(row, values, count * sizeof *values);
}

VECTORISED void load_e4m3(float *restrict values, const char *restrict row, float scale,
                          int count) {
    for (int i = 0; i < count; i++) values[i] = e4m3_to_float((uint8_t)row[i]) * scale;
}

void store_e4m3(char *restrict row, const float *restrict values, float scale, int count) {
    for (int i = 0; i < count; i++) row[i] = (char)float_to_e4m3(values[i] / scale);
}

void load_e2m1(float *restrict values, const char *restrict row, float scale, int count) {
    for (int i = 0; i < count; i += 2) {
        const uint8_t pair = (uint8_t)row[i / 2];
        values[i] = e2m1_to_float(pair) * scale;
        values[i + 1] = e2m1_to_float(pair >> 4) * scale;
    }
}

void store_e2m1(char *restrict row, const float *restrict values, float scale, int count) {
    for (int i = 0; i < count; i += 2) {
        const int low = float_to_e2m1(values[i] / scale);
        const int high = float_to_e2m1(values[i + 1] / scale);
        row[i / 2] = (char)(high << 4 | low);
    }
}

VECTORISED void add_row(float *restrict values, const char *restrict row, dcd_dtype dtype,
                        int count) {
    const uint16_t *codes = (const uint16_t *)row;
    if (dtype == DCD_BF16)
        for (int i = 0; i < count; i++) values[i] += bf16_to_float(codes[i]);
    else if (dtype == DCD_F16)
        for (int i = 0; i < count; i++) values[i] += f16_to_float(codes[i]);
    else
        for (int i = 0; i < count; i++) values[i] += ((const float *)row)[i];
}

VECTORISED void scale_row(float *restrict values, const float *restrict weights, float offset,
                          float factor, int count) {
    for (int i = 0; i < count; i++) values[i] = factor * values[i] * (offset + weights[i]);
}

float largest_magnitude(const float *values, int count) {
    float largest = 0;
    for (int i = 0; i < count; i++)
        if (fabsf(values[i]) > largest) largest = fabsf(values[i]);
    return largest;
}

float fp8_scale(float largest) { return fmaxf(largest, 1e-12f) / E4M3_MAX; }

VECTORISED float row_dot(const float *a, const float *b, int count) {
    const lanes *x = (const lanes *)a, *y = (const lanes *)b;
    const int blocks = count / BLOCK;
    lanes s0 = {0}, s1 = {0}, s2 = {0}, s3 = {0};
    for (int block = 0; block < blocks; block++, x += CHAINS, y += CHAINS) {
        s0 += x[0] * y[0];
        s1 += x[1] * y[1];
        s2 += x[2] * y[2];
        s3 += x[3] * y[3];
    }
    const lanes s = (s0 + s1) + (s2 + s3);
    float sum = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
    for (int i = blocks * BLOCK; i < count; i++) sum += a[i] * b[i];
    return sum;
}

VECTORISED void blend_rows(float *sum, int count, float keep, const float *weights,
                           const float *rows, int row_count, int stride) {
    for (int column = 0; column < count; column += BLOCK) {
        /* The new rows are summed apart, so that a large `sum` rounds once and not once a row. */
        lanes s0 = {0}, s1 = {0}, s2 = {0}, s3 = {0};
        const float *row = rows + column;
        for (int i = 0; i < row_count; i++) {
            const lanes *x = (const lanes *)(row + (ptrdiff_t)i * stride);
            s0 += weights[i] * x[0];
            s1 += weights[i] * x[1];
            s2 += weights[i] * x[2];
            s3 += weights[i] * x[3];
        }
        lanes *total = (lanes *)(sum + column);
        total[0] = keep * total[0] + s0;
        total[1] = keep * total[1] + s1;
        total[2] = keep * total[2] + s2;
        total[3] = keep * total[3] + s3;
    }
}
