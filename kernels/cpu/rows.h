/* The inner loops of the CPU kernels. A kernel widens a row to f32, computes, and narrows it again.
 * Sums are taken in a fixed order, so their bits are the same with and without vector units. */
#ifndef DECODED_KERNELS_CPU_ROWS_H
#define DECODED_KERNELS_CPU_ROWS_H

#include <decoded/types.h>

/* `dtype` is f32, bf16 or f16. */
void load_row(float *restrict values, const char *restrict row, dcd_dtype dtype, int count);
void store_row(char *restrict row, const float *restrict values, dcd_dtype dtype, int count);

/* Loads multiply by `scale` and stores divide by it. `count` is of values, not of bytes. */
void load_e4m3(float *restrict values, const char *restrict row, float scale, int count);
void store_e4m3(char *restrict row, const float *restrict values, float scale, int count);
void load_e2m1(float *restrict values, const char *restrict row, float scale, int count);
void store_e2m1(char *restrict row, const float *restrict values, float scale, int count);

static inline float load_value(const char *address, dcd_dtype dtype) {
    float value;
    load_row(&value, address, dtype, 1);
    return value;
}

/* values += a row of f32, bf16 or f16. */
void add_row(float *restrict values, const char *restrict row, dcd_dtype dtype, int count);
/* values = factor * values * (offset + weights), as a norm needs it. */
void scale_row(float *restrict values, const float *restrict weights, float offset, float factor,
               int count);

/* Ignores NaN. */
float largest_magnitude(const float *values, int count);
/* The scale that quantize_fp8 gives to a tensor with this largest magnitude. */
float fp8_scale(float largest);

float row_dot(const float *a, const float *b, int count);

/* sum = keep * sum + weights[0] * (row 0) + weights[1] * (row 1) + ...
 * Rows lie `stride` values apart, and `count` is a multiple of 32. */
void blend_rows(float *sum, int count, float keep, const float *weights, const float *rows,
                int row_count, int stride);

#endif
