/* nvfp4_gemv and gemv: tokens times a matrix of weights. */
#ifndef DECODED_PROTO_OPS_GEMV_H
#define DECODED_PROTO_OPS_GEMV_H

#include "proto/ops/declare.h"

enum { GEMV_MAX_TOKENS = 16, GEMV_GROUP = 16 };

#define GEMV_TENSORS(X)                                                                            \
    X(GEMV_W, w, 3, INPUT | WEIGHT, "[E, M, K] weights; in nvfp4_gemv a row is K/2 bytes")         \
    X(GEMV_X, x, 3, INPUT, "[L or 1, N, K] activations, N at most 16")                             \
    X(GEMV_ALPHA, alpha, 2, INPUT | OPTIONAL | WEIGHT | SCALAR,                                    \
      "f32 scalar, [E, 1] or [E, M]; multiplies")                                                  \
    X(GEMV_BIAS, bias, 2, INPUT | OPTIONAL | WEIGHT, "[E, M] f32, bf16 or f16")                    \
    X(GEMV_EXPERT_IDS, expert_ids, 1, INPUT | OPTIONAL | INDEX,                                    \
      "[L] matrices; negative gives zeros")                                                        \
    X(GEMV_OUT, out, 3, OUTPUT, "[L, N, M]")
#define GEMV_OPTIONS(X)                                                                            \
    X(GEMV_OUT_DTYPE, out_dtype, CHOICE(BY_TENSORS, "f16", "bf16", "f32"),                         \
      "default: x's type, f16 for NVFP4")

#define NVFP4_GEMV_TENSORS(X)                                                                      \
    GEMV_TENSORS(X)                                                                                \
    X(GEMV_W_SCALE, w_scale, 3, INPUT | WEIGHT, "[E, M, K/16] e4m3")                               \
    X(GEMV_X_SCALE, x_scale, 3, INPUT | OPTIONAL, "[L or 1, N, K/16] e4m3, with an NVFP4 x")
#define NVFP4_GEMV_OPTIONS(X)                                                                      \
    GEMV_OPTIONS(X)                                                                                \
    X(GEMV_SCALE_LAYOUT, scale_layout, CHOICE(0, "plain", "blocked"), "of both scale tensors")
enum { NVFP4_GEMV_TENSORS(OP_CONSTANT) };
enum { NVFP4_GEMV_OPTIONS(OP_CONSTANT) };

typedef struct gemv_shape {
    dcd_dtype w_dtype, x_dtype; /* e2m1 (also when typed as bytes), bf16 or f16 */
    dcd_dtype out_dtype;
    int32_t m, k, n, l, experts;
    bool blocked;   /* the layout of both scale tensors */
    bool routed;    /* there are expert_ids */
    bool x_aligned; /* its address and strides are multiples of 16 bytes */
} gemv_shape;

typedef struct gemv_args {
    gemv_shape shape;
    operand w, w_scale; /* [E, M, bytes or values]; blocked scales [E, bytes] */
    operand x, x_scale; /* [L, N, bytes or values]; blocked scales [L, bytes] */
    operand alpha;      /* [E, M], broadcast by zero strides */
    operand bias;       /* [E, M] */
    operand expert_ids; /* [L] */
    operand out;        /* [L, N, M] */
} gemv_args;

#endif
