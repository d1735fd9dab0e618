/* rms_norm: each row divided by its root mean square, after adding it to a residual. */
#ifndef DECODED_PROTO_OPS_RMS_NORM_H
#define DECODED_PROTO_OPS_RMS_NORM_H

#include "proto/ops/declare.h"

#define RMS_NORM_TENSORS(X)                                                                        \
    X(NORM_X, x, 3, INPUT, "[T, D] or [T, H, D] bf16 or f16")                                      \
    X(NORM_WEIGHT, weight, 1, INPUT | WEIGHT, "[D] f32, bf16 or f16")                              \
    X(NORM_RESIDUAL, residual, 3, UPDATED | OPTIONAL,                                              \
      "like x, which is added to it; the sum is normed")                                           \
    X(NORM_OUT, out, 3, OUTPUT | MAY_BE(NORM_X), "[T, D] or [T, H, D] like x; may be x")
#define RMS_NORM_OPTIONS(X)                                                                        \
    X(NORM_EPS, eps, NUMBER(1e-6, 0), "is added to the mean square")                               \
    X(NORM_OFFSET, offset, NUMBER(0, -FLT_MAX), "is added to weight")
enum { RMS_NORM_TENSORS(OP_CONSTANT) };
enum { RMS_NORM_OPTIONS(OP_CONSTANT) };

typedef struct rms_norm_shape {
    int32_t width;
    bool aligned; /* every tensor is, and `width` is a multiple of 8 */
} rms_norm_shape;

typedef struct rms_norm_args {
    rms_norm_shape shape;
    RMS_NORM_TENSORS(OP_OPERAND)
    int32_t rows, inner; /* row r is [r / inner, r % inner] */
    float eps, offset;
} rms_norm_args;

#endif
