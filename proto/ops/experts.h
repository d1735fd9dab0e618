/* experts: a mixture of SwiGLU feed-forward networks, each read for many of its tokens at once. */
#ifndef DECODED_PROTO_OPS_EXPERTS_H
#define DECODED_PROTO_OPS_EXPERTS_H

#include "proto/ops/declare.h"

enum { EXPERTS_MAX = 4096, EXPERTS_MAX_PICKS = 32 };

#define EXPERTS_TENSORS(X)                                                                         \
    X(EXPERTS_X, x, 2, INPUT | ALIGNED | MAY_BE(EXPERTS_OUT), "[T, D] bf16; may be out")           \
    X(EXPERTS_NORM_WEIGHT, norm_weight, 1, INPUT | OPTIONAL | WEIGHT | ALIGNED,                    \
      "[D] f32, bf16 or f16; x is RMS-normed first")                                               \
    X(EXPERTS_IDS, expert_ids, 2, INPUT | OPTIONAL | INDEX,                                        \
      "[T, P]; negative means none; default all E")                                                \
    X(EXPERTS_WEIGHTS, expert_weights, 2, INPUT | OPTIONAL, "[T, P] f32; default 1")               \
    X(EXPERTS_W_UP, w_up, 3, INPUT | WEIGHT,                                                       \
      "[E, 2F, D] gate rows, then up rows; bf16, f16, e4m3 or NVFP4")                              \
    X(EXPERTS_W_UP_SCALE, w_up_scale, 3, INPUT | OPTIONAL | WEIGHT, "as a GEMV's w_scale")         \
    X(EXPERTS_UP_ALPHA, up_alpha, 2, INPUT | OPTIONAL | WEIGHT | SCALAR,                           \
      "f32 scalar, [E, 1] or [E, 2F]")                                                             \
    X(EXPERTS_W_DOWN, w_down, 3, INPUT | WEIGHT, "[E, D, F] in any of those formats")              \
    X(EXPERTS_W_DOWN_SCALE, w_down_scale, 3, INPUT | OPTIONAL | WEIGHT, "as a GEMV's w_scale")     \
    X(EXPERTS_DOWN_ALPHA, down_alpha, 2, INPUT | OPTIONAL | WEIGHT | SCALAR,                       \
      "f32 scalar, [E, 1] or [E, D]")                                                              \
    X(EXPERTS_RESIDUAL, residual, 2, INPUT | OPTIONAL | MAY_BE(EXPERTS_OUT),                       \
      "[T, D] bf16; added last; may be out")                                                       \
    X(EXPERTS_OUT, out, 2, OUTPUT, "[T, D] bf16")
#define EXPERTS_OPTIONS(X)                                                                         \
    X(EXPERTS_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of the norm of x")                             \
    X(EXPERTS_NORM_OFFSET, norm_offset, NUMBER(0, -FLT_MAX), "is added to norm_weight")
enum { EXPERTS_TENSORS(OP_CONSTANT) };
enum { EXPERTS_OPTIONS(OP_CONSTANT) };

typedef struct experts_shape {
    int32_t tokens, picks, experts; /* T, P and E; P is E unless `routed` */
    int32_t hidden, width;          /* D and F, multiples of 16 */
    dcd_dtype up_dtype, down_dtype; /* e2m1 or e4m3 (also when typed as bytes), bf16 or f16 */
    int32_t up_scale_rows, down_scale_rows; /* as gemv_shape's scale_rows */
    bool routed, normed;
    bool aligned; /* w_up and w_down have addresses and strides that are multiples of 16 bytes */
} experts_shape;

typedef struct experts_args {
    experts_shape shape;
    EXPERTS_TENSORS(OP_OPERAND)
    float norm_eps, norm_offset;
} experts_args;

#endif
