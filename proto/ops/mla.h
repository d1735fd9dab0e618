/* mla_decode and mla_append: latent attention, and writing its cache. */
#ifndef DECODED_PROTO_OPS_MLA_H
#define DECODED_PROTO_OPS_MLA_H

#include "proto/ops/attention.h"
#include "proto/ops/rope.h"

enum {
    MLA_KEY = 576,
    MLA_VALUE = 512,
    MLA_ROPE = MLA_KEY - MLA_VALUE,
    MLA_MAX_HEADS = 128,
    MLA_MXFP4_BYTES = 288,
    MLA_MXFP4_SCALES = 18,
    MLA_FP8_DS_BYTES = 656,
};

#define MLA_DECODE_TENSORS(X)                                                                      \
    X(MLA_Q, q, 3, INPUT | ALIGNED, "[T, H, 576] bf16, f16 or e4m3")                               \
    X(MLA_Q_SCALE, q_scale, 0, INPUT | OPTIONAL | SCALAR, "scalar f32, with an e4m3 q")            \
    X(MLA_KV, kv, 3, INPUT | ALIGNED,                                                              \
      "[pages, page_size, row]; its dtype and row give the format")                                \
    X(MLA_KV_SCALE, kv_scale, 3, INPUT | OPTIONAL | SCALAR,                                        \
      "fp8: scalar f32; mxfp4: e8m0 [pages, page_size, 18]")                                       \
    X(MLA_QO_INDPTR, qo_indptr, 1, INPUT | OPTIONAL | INDEX,                                       \
      "[B + 1] each request's queries; default one each")                                          \
    X(MLA_KV_INDPTR, kv_indptr, 1, INPUT | OPTIONAL | INDEX,                                       \
      "[B + 1] each request's range of kv_indices")                                                \
    X(MLA_KV_INDICES, kv_indices, 1, INPUT | OPTIONAL | INDEX, "pages; default the range itself")  \
    X(MLA_KV_LENS, kv_lens, 1, INPUT | OPTIONAL | INDEX, "[B] lengths in tokens")                  \
    X(MLA_BLOCK_TABLE, block_table, 2, INPUT | OPTIONAL | INDEX, "[B, max_pages] pages")           \
    X(MLA_TOPK_INDICES, topk_indices, 2, INPUT | OPTIONAL | INDEX,                                 \
      "[T, k] cache rows; negative means none")                                                    \
    X(MLA_OUT, out, 3, OUTPUT | ALIGNED, "[T, H, 512] f16 if q is, else bf16")                     \
    X(MLA_LSE, lse, 2, OUTPUT | OPTIONAL, "[T, H] f32, natural log of the softmax's sum")
#define MLA_DECODE_OPTIONS(X)                                                                      \
    X(MLA_SM_SCALE, sm_scale, NUMBER(REQUIRED, -FLT_MAX),                                          \
      "multiplies the scores: 1/16 for GLM-4.7-Flash, 0.135234 for DeepSeek-V3")                   \
    X(MLA_LOGIT_CAP, logit_cap, NUMBER(0, -FLT_MAX), "if positive, a tanh cap on the scores")      \
    X(MLA_CAUSAL, causal, FLAG(true), "a query sees no row after its own")                         \
    X(MLA_NUM_SPLITS, num_splits, WHOLE(0, 0, INT32_MAX),                                          \
      "most splits of a request; 0 lets the kernel choose")                                        \
    X(MLA_BATCH_INVARIANT, batch_invariant, FLAG(false), "a request's bits ignore the batch")      \
    X(MLA_Q_FP8, q_fp8, CHOICE(Q_FP8_NEVER, "never", "always", "auto"),                            \
      "quantise q for an fp8 cache")
enum { MLA_DECODE_TENSORS(OP_CONSTANT) };
enum { MLA_DECODE_OPTIONS(OP_CONSTANT) };

typedef attention_shape mla_decode_shape;
typedef attention_args mla_decode_args;

#define MLA_APPEND_TENSORS(X)                                                                      \
    X(APPEND_ROWS, rows, 2, INPUT | ALIGNED, "[T, 576] bf16 or f16")                               \
    X(APPEND_SLOTS, slots, 1, INPUT | INDEX, "[T] cache rows; negative skips")                     \
    X(APPEND_KV, kv, 3, UPDATED | ALIGNED, "[pages, page_size, row]")                              \
    X(APPEND_KV_SCALE, kv_scale, 3, UPDATED | OPTIONAL | SCALAR,                                   \
      "fp8: scalar f32, read; mxfp4: written")                                                     \
    X(APPEND_NORM_WEIGHT, norm_weight, 1, INPUT | OPTIONAL | WEIGHT,                               \
      "[512] weight of an RMS norm of a row's first 512 values")                                   \
    ROTATION_TENSORS(X, APPEND, OPTIONAL)                                                          \
    X(APPEND_Q_ROPE, q_rope, 3, INPUT | OPTIONAL, "[T, H, 64] of the dtype of rows")               \
    X(APPEND_Q_OUT, q_out, 3, OUTPUT | OPTIONAL | MAY_BE(APPEND_Q_ROPE),                           \
      "[T, H, 64] q_rope, turned; may be q_rope")
#define MLA_APPEND_OPTIONS(X)                                                                      \
    X(APPEND_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of the norm")                                   \
    ROTATION_OPTIONS(X, APPEND, rope_scale)
enum { MLA_APPEND_TENSORS(OP_CONSTANT) };
enum { MLA_APPEND_OPTIONS(OP_CONSTANT) };

typedef struct mla_append_shape {
    kv_format format;
    dcd_dtype rows_dtype; /* bf16 or f16, whatever the format */
    bool untyped_fp8;
} mla_append_shape;

typedef struct mla_append_args {
    mla_append_shape shape;
    paged_cache cache;
    operand rows, slots, norm_weight, q_rope, q_out;
    rotation_args rotation; /* of all MLA_ROPE values, or none */
    int32_t tokens, heads;  /* no heads without q_rope */
    float norm_eps;
} mla_append_args;

#endif
