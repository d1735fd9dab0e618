/* quantize_fp8, copy and random, which take tensors of any rank as runs of contiguous elements. */
#ifndef DECODED_PROTO_OPS_RUNS_H
#define DECODED_PROTO_OPS_RUNS_H

#include "proto/ops/declare.h"

/* Two tensors of one shape as `count` runs of `length` contiguous elements. Run i has the
 * row-major coordinates of i in `shape`. Axes are merged wherever both tensors allow it. */
typedef struct run_layout {
    int32_t ndim; /* 0 for one run */
    int64_t shape[DCD_MAX_DIMS], src_stride[DCD_MAX_DIMS], dst_stride[DCD_MAX_DIMS]; /* bytes */
    int64_t count, length;
} run_layout;

#define QUANTIZE_FP8_TENSORS(X)                                                                    \
    X(QUANTIZE_X, x, 0, INPUT, "[...] bf16 or f16, of any shape")                                  \
    X(QUANTIZE_OUT, out, 0, OUTPUT, "[...] e4m3, of x's shape")                                    \
    X(QUANTIZE_SCALE, scale, 0, OUTPUT, "scalar f32")
#define QUANTIZE_FP8_OPTIONS(X)
enum { QUANTIZE_FP8_TENSORS(OP_CONSTANT) };

typedef struct quantize_fp8_shape {
    dcd_dtype x_dtype;
} quantize_fp8_shape;

typedef struct quantize_fp8_args {
    quantize_fp8_shape shape;
    const char *x;
    char *out;
    float *scale;
    run_layout runs;
} quantize_fp8_args;

#define COPY_TENSORS(X)                                                                            \
    X(COPY_SRC, src, 1, INPUT | MAY_BE(COPY_DST), "rows along the first axis; may be dst")         \
    X(COPY_SRC_ROWS, src_rows, 1, INPUT | OPTIONAL | INDEX, "[pairs]; negative writes zeros")      \
    X(COPY_DST_ROWS, dst_rows, 1, INPUT | OPTIONAL | INDEX, "[pairs]; negative skips")             \
    X(COPY_DST, dst, 1, UPDATED, "of src's dtype and row shape")
#define COPY_OPTIONS(X)
enum { COPY_TENSORS(OP_CONSTANT) };

typedef struct copy_shape {
    int32_t unit; /* 1, 2, 4, 8 or 16: divides every address, stride and run length */
} copy_shape;

typedef struct copy_args {
    copy_shape shape;
    operand src, dst;           /* only stride[0] is set */
    operand src_rows, dst_rows; /* [pairs] */
    int32_t pairs, src_count, dst_count;
    run_layout row; /* of one row; its elements are bytes */
} copy_args;

#define RANDOM_TENSORS(X)                                                                          \
    X(RANDOM_OUT, out, 0, UPDATED, "of any shape: f32, bf16, f16, e4m3 or e2m1")
#define RANDOM_OPTIONS(X)                                                                          \
    X(RANDOM_SEED, seed, WHOLE(0, 0, 0x1p53), "the same seed gives the same values")               \
    X(RANDOM_MEAN, mean, NUMBER(0, -FLT_MAX), "of the values")                                     \
    X(RANDOM_DEVIATION, deviation, NUMBER(1, 0), "their standard deviation")
enum { RANDOM_TENSORS(OP_CONSTANT) };
enum { RANDOM_OPTIONS(OP_CONSTANT) };

typedef struct random_shape {
    dcd_dtype dtype;
} random_shape;

typedef struct random_args {
    random_shape shape;
    char *out;
    run_layout runs; /* `out` is both of its tensors */
    uint64_t seed;
    float mean, deviation;
} random_args;

#endif
