/* The inner loops of every product of weights and tokens. They are compiled once for each
 * instruction set, and chosen at run time.
 *
 * Every sum of one row and one token is taken in the same order, however many tokens there are and
 * whether the row was widened first. */
#ifndef DECODED_KERNELS_CPU_DOTS_H
#define DECODED_KERNELS_CPU_DOTS_H

#include <decoded/types.h>

enum { DOT_ROWS = 4, DOT_CHUNK = 2048 };

/* Up to DOT_CHUNK values of a row. They start at a multiple of DOT_CHUNK. */
typedef struct packed_row {
    const char *values;
    const char *scales; /* e2m1: an e4m3 for each 16 values. e4m3: an f32 for each 128, or NULL */
} packed_row;

typedef struct row_format {
    dcd_dtype dtype;   /* f32, bf16, f16, e4m3 or e2m1 */
    int32_t quad_step; /* e2m1: bytes from four scales to the next four */
    int64_t ahead;     /* bytes from a row's values to those that are wanted next */
} row_format;

/* `count` is a multiple of 16. */
typedef struct dot_functions {
    void (*widen)(float *values, const row_format *format, packed_row row, int count);
    /* sums[t * sum_stride + r] += rows[r] . tokens[t] */
    void (*multiply)(float *sums, int sum_stride, const row_format *format,
                     const packed_row rows[DOT_ROWS], const float *tokens, int token_count,
                     int count);
} dot_functions;

extern const dot_functions plain_dots, avx2_dots;

/* The fastest that this processor can run. */
const dot_functions *best_dots(void);

#endif
