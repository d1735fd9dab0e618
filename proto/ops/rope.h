/* rope: rotary position embedding, alone or as a part of gqa_append and mla_append. */
#ifndef DECODED_PROTO_OPS_ROPE_H
#define DECODED_PROTO_OPS_ROPE_H

#include "proto/ops/declare.h"

/* Pair i of token t turns by positions[t] * frequencies[i], and is multiplied by `scale`. */
typedef struct rotation_args {
    const int32_t *positions;
    const float *frequencies;
    int32_t pairs; /* 0: nothing turns */
    float scale;
    bool interleaved; /* a pair is values 2 i and 2 i + 1, and not i and i + pairs */
} rotation_args;

/* An op that turns has these in a row, so that the first one's constant names both. */
#define ROTATION_TENSORS(X, OP, traits)                                                            \
    X(OP##_POSITIONS, positions, 1, INPUT | INDEX | (traits), "[T] each token's position")         \
    X(OP##_FREQUENCIES, frequencies, 1, INPUT | WEIGHT | (traits),                                 \
      "[pairs] f32, in radians a position; the first 2 * pairs values turn")
#define ROTATION_OPTIONS(X, OP, scale)                                                             \
    X(OP##_INTERLEAVED, interleaved, FLAG(false), "neighbours are a pair, and not the halves")     \
    X(OP##_ROTATION_SCALE, scale, NUMBER(1, -FLT_MAX), "multiplies the values that turn")

#define ROPE_TENSORS(X)                                                                            \
    X(ROPE_X, x, 3, UPDATED, "[T, H, D] bf16 or f16")                                              \
    ROTATION_TENSORS(X, ROPE, 0)
#define ROPE_OPTIONS(X) ROTATION_OPTIONS(X, ROPE, scale)
enum { ROPE_TENSORS(OP_CONSTANT) };
enum { ROPE_OPTIONS(OP_CONSTANT) };

enum { ROPE_MAX_HEADS = 4096, ROPE_MAX_PAIRS = 512 };

typedef struct rope_shape {
    dcd_dtype dtype;
} rope_shape;

typedef struct rope_args {
    rope_shape shape;
    operand x;
    rotation_args rotation;
    int32_t tokens, heads;
} rope_args;

#endif
