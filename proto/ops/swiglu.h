/* swiglu: silu(gate) * up. */
#ifndef DECODED_PROTO_OPS_SWIGLU_H
#define DECODED_PROTO_OPS_SWIGLU_H

#include "proto/ops/declare.h"

#define SWIGLU_TENSORS(X)                                                                          \
    X(SWIGLU_GATE, gate, 2, INPUT, "[T, F] bf16 or f16")                                           \
    X(SWIGLU_UP, up, 2, INPUT, "[T, F] likewise")                                                  \
    X(SWIGLU_OUT, out, 2, OUTPUT | MAY_BE(SWIGLU_GATE) | MAY_BE(SWIGLU_UP),                        \
      "[T, F] likewise; may be either input")
#define SWIGLU_OPTIONS(X)
enum { SWIGLU_TENSORS(OP_CONSTANT) };

typedef struct swiglu_shape {
    int32_t width;
    bool aligned; /* all three are, and `width` is a multiple of 8 */
} swiglu_shape;

typedef struct swiglu_args {
    swiglu_shape shape;
    SWIGLU_TENSORS(OP_OPERAND)
    int32_t tokens;
} swiglu_args;

#endif
