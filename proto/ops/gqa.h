/* gqa_decode and gqa_append: grouped-query attention, and writing its caches. */
#ifndef DECODED_PROTO_OPS_GQA_H
#define DECODED_PROTO_OPS_GQA_H

#include "proto/ops/attention.h"
#include "proto/ops/rope.h"

enum { GQA_MAX_HEADS = 256, GQA_MAX_COLUMNS = 256 };

/* Both ops have these in a row, so that the first one's constant names them all. */
#define GQA_CACHE_TENSORS(X, OP, role)                                                             \
    X(OP##_K_CACHE, k_cache, 4, (role) | ALIGNED, "[pages, page_size, KV, D] bf16 or e4m3")        \
    X(OP##_V_CACHE, v_cache, 4, (role) | ALIGNED, "[pages, page_size, KV, D] laid out as k_cache") \
    X(OP##_K_SCALE, k_scale, 0, INPUT | OPTIONAL | SCALAR, "scalar f32, with e4m3 caches")         \
    X(OP##_V_SCALE, v_scale, 0, INPUT | OPTIONAL | SCALAR, "scalar f32, with e4m3 caches")

#define GQA_DECODE_TENSORS(X)                                                                      \
    X(GQA_Q, q, 3, INPUT | ALIGNED, "[T, H, D] bf16; D is 64, 128 or 256")                         \
    GQA_CACHE_TENSORS(X, GQA, INPUT)                                                               \
    X(GQA_BLOCK_TABLE, block_table, 2, INPUT | INDEX, "[B, max_pages] pages")                      \
    X(GQA_KV_LENS, kv_lens, 1, INPUT | INDEX, "[B] lengths in tokens, with the queries' own")      \
    X(GQA_QO_INDPTR, qo_indptr, 1, INPUT | OPTIONAL | INDEX,                                       \
      "[B + 1] each request's queries; default one each")                                          \
    X(GQA_OUTPUT_GATE, output_gate, 3, INPUT | OPTIONAL | ALIGNED,                                 \
      "[T, H, D] bf16; its sigmoid multiplies the result")                                         \
    X(GQA_OUT, out, 3, OUTPUT | ALIGNED, "[T, H, D] bf16")
#define GQA_DECODE_OPTIONS(X)                                                                      \
    X(GQA_SM_SCALE, sm_scale, NUMBER(BY_TENSORS, -FLT_MAX), "multiplies the scores; default D^-0.5")
enum { GQA_DECODE_TENSORS(OP_CONSTANT) };
enum { GQA_DECODE_OPTIONS(OP_CONSTANT) };

typedef attention_shape gqa_decode_shape;
typedef attention_args gqa_decode_args;

#define GQA_APPEND_TENSORS(X)                                                                      \
    X(GQA_APPEND_Q, q, 3, INPUT | ALIGNED, "[T, H, D] bf16; D is 64, 128 or 256")                  \
    X(GQA_APPEND_K, k, 3, INPUT | ALIGNED, "[T, KV, D] bf16")                                      \
    X(GQA_APPEND_V, v, 3, INPUT | ALIGNED, "[T, KV, D] bf16")                                      \
    X(GQA_APPEND_SLOTS, slots, 1, INPUT | INDEX, "[T] cache rows; negative skips")                 \
    GQA_CACHE_TENSORS(X, GQA_APPEND, UPDATED)                                                      \
    X(GQA_APPEND_Q_NORM, q_norm, 1, INPUT | OPTIONAL | WEIGHT, "[D] weight of an RMS norm of q")   \
    X(GQA_APPEND_K_NORM, k_norm, 1, INPUT | OPTIONAL | WEIGHT, "[D] weight of an RMS norm of k")   \
    ROTATION_TENSORS(X, GQA_APPEND, OPTIONAL)                                                      \
    X(GQA_APPEND_Q_OUT, q_out, 3, OUTPUT | ALIGNED | MAY_BE(GQA_APPEND_Q),                         \
      "[T, H, D] bf16, q normed and turned; may be q")
#define GQA_APPEND_OPTIONS(X)                                                                      \
    X(GQA_APPEND_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of both norms")                             \
    X(GQA_APPEND_NORM_OFFSET, norm_offset, NUMBER(0, -FLT_MAX), "is added to the norms' weights")  \
    ROTATION_OPTIONS(X, GQA_APPEND, rope_scale)
enum { GQA_APPEND_TENSORS(OP_CONSTANT) };
enum { GQA_APPEND_OPTIONS(OP_CONSTANT) };

typedef struct gqa_append_shape {
    kv_format format; /* bf16 or fp8 */
    int32_t columns;  /* D */
    bool untyped_fp8;
} gqa_append_shape;

typedef struct gqa_append_args {
    gqa_append_shape shape;
    paged_cache keys, values;
    operand q, k, v, slots, q_norm, k_norm, q_out;
    rotation_args rotation;
    int32_t tokens, heads, kv_heads;
    float norm_eps, norm_offset;
} gqa_append_args;

#endif
