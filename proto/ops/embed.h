/* embed: rows of a table, by number. */
#ifndef DECODED_PROTO_OPS_EMBED_H
#define DECODED_PROTO_OPS_EMBED_H

#include "proto/ops/declare.h"

#define EMBED_TENSORS(X)                                                                           \
    X(EMBED_TABLE, table, 2, INPUT, "[V, D] bf16, f16 or f32")                                     \
    X(EMBED_IDS, ids, 1, INPUT | INDEX, "[T] rows; negative gives zeros")                          \
    X(EMBED_OUT, out, 2, OUTPUT, "[T, D] bf16")
#define EMBED_OPTIONS(X)
enum { EMBED_TENSORS(OP_CONSTANT) };

typedef struct embed_shape {
    int32_t width;
    bool aligned; /* table and out are, and `width` is a multiple of 8 */
} embed_shape;

typedef struct embed_args {
    embed_shape shape;
    EMBED_TENSORS(OP_OPERAND)
    int32_t tokens, rows;
} embed_args;

#endif
