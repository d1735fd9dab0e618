/* gemv, fp8_gemv and nvfp4_gemv: tokens times a matrix of weights, with what comes before and
 * after. */
#ifndef DECODED_PROTO_OPS_GEMV_H
#define DECODED_PROTO_OPS_GEMV_H

#include "proto/ops/declare.h"

enum {
    GEMV_MAX_TOKENS = 16, /* of an NVFP4 x, and of the calls that share a pass */
    GEMV_GROUP = 16,      /* values of one NVFP4 scale; K is a multiple of it */
    GEMV_BLOCK = 128,     /* columns, and perhaps rows, of one scale of e4m3 weights */
};

typedef enum gemv_activation { GEMV_NO_ACTIVATION, GEMV_SWIGLU } gemv_activation;

#define GEMV_TENSORS(X)                                                                            \
    X(GEMV_W, w, 3, INPUT | WEIGHT, "[E, M, K] weights; in nvfp4_gemv a row is K/2 bytes")         \
    X(GEMV_X, x, 3, INPUT, "[L or 1, N, K] activations")                                           \
    X(GEMV_ALPHA, alpha, 2, INPUT | OPTIONAL | WEIGHT | SCALAR,                                    \
      "f32 scalar, [E, 1] or [E, M]; multiplies")                                                  \
    X(GEMV_BIAS, bias, 2, INPUT | OPTIONAL | WEIGHT, "[E, M] f32, bf16 or f16")                    \
    X(GEMV_EXPERT_IDS, expert_ids, 1, INPUT | OPTIONAL | INDEX,                                    \
      "[L] matrices; negative gives zeros")                                                        \
    X(GEMV_OUT, out, 3, OUTPUT, "[L, N, M], or M/2 wide after swiglu")                             \
    X(GEMV_NORM_WEIGHT, norm_weight, 1, INPUT | OPTIONAL | WEIGHT | ALIGNED,                       \
      "[K] f32, bf16 or f16; x is RMS-normed first")                                               \
    X(GEMV_RESIDUAL, residual, 3, INPUT | OPTIONAL | MAY_BE(GEMV_OUT),                             \
      "of out's shape; added last; may be out")
#define GEMV_OPTIONS(X)                                                                            \
    X(GEMV_OUT_DTYPE, out_dtype, CHOICE(BY_TENSORS, "f16", "bf16", "f32"),                         \
      "default: x's type, f16 for NVFP4")                                                          \
    X(GEMV_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of the norm of x")                                \
    X(GEMV_NORM_OFFSET, norm_offset, NUMBER(0, -FLT_MAX), "is added to norm_weight")               \
    X(GEMV_ACTIVATION, activation, CHOICE(GEMV_NO_ACTIVATION, "none", "swiglu"),                   \
      "swiglu: silu(first half of the rows) * second half")

#define FP8_GEMV_TENSORS(X)                                                                        \
    GEMV_TENSORS(X)                                                                                \
    X(GEMV_W_SCALE, w_scale, 3, INPUT | OPTIONAL | WEIGHT, "[E, M/128 or M, K/128] f32, rounded up")
#define FP8_GEMV_OPTIONS(X) GEMV_OPTIONS(X)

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
    dcd_dtype w_dtype; /* e2m1 or e4m3 (also when typed as bytes), bf16 or f16 */
    dcd_dtype x_dtype; /* e2m1, bf16 or f16 */
    dcd_dtype out_dtype;
    int32_t m; /* rows of w; out is half as wide with `swiglu` */
    int32_t k, n, l, experts;
    int32_t scale_rows; /* rows of w that share a row of w_scale: 1 or 128, or 0 without one */
    bool blocked;       /* the layout of both NVFP4 scale tensors */
    bool routed;        /* there are expert_ids */
    bool x_aligned;     /* its address and strides are multiples of 16 bytes */
    bool normed;        /* there is a norm_weight; x then has 16 bits */
    bool swiglu, residual;
} gemv_shape;

/* Blocked scales are [E or L, bytes]. Zero strides broadcast x and alpha. */
typedef struct gemv_args {
    gemv_shape shape;
    NVFP4_GEMV_TENSORS(OP_OPERAND)
    float norm_eps, norm_offset;
} gemv_args;

static inline bool gemv_is_fused(const gemv_shape *shape) {
    return shape->normed || shape->swiglu || shape->residual;
}

#endif
