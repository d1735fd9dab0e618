/* mla_decode and mla_append: latent attention, and writing its cache. */
#ifndef DECODED_PROTO_OPS_MLA_H
#define DECODED_PROTO_OPS_MLA_H

#include "proto/ops/declare.h"

enum {
    MLA_KEY = 576,
    MLA_VALUE = 512,
    MLA_MAX_HEADS = 128,
    MLA_MXFP4_BYTES = 288,
    MLA_MXFP4_SCALES = 18,
    MLA_FP8_DS_BYTES = 656,
    /* Where kv_indptr falls, requests can name the same entries again and again. If the requests
     * whose own ranges are valid name more than this many times `index_entries` pages in all,
     * every request offends. That keeps the work within the cap. */
    MLA_MAX_REUSE = 4,
};

typedef enum kv_format { KV_BF16, KV_F16, KV_FP8, KV_MXFP4, KV_FP8_DS } kv_format;
typedef enum kv_addressing { KV_CSR, KV_TABLE, KV_TOPK } kv_addressing;
typedef enum q_fp8_mode { Q_FP8_NEVER, Q_FP8_ALWAYS, Q_FP8_AUTO } q_fp8_mode;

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
    X(MLA_SM_SCALE, sm_scale, NUMBER(1.0 / 24, -FLT_MAX), "multiplies the scores")                 \
    X(MLA_LOGIT_CAP, logit_cap, NUMBER(0, -FLT_MAX), "if positive, a tanh cap on the scores")      \
    X(MLA_CAUSAL, causal, FLAG(true), "a query sees no row after its own")                         \
    X(MLA_NUM_SPLITS, num_splits, WHOLE(0, 0, INT32_MAX),                                          \
      "most splits of a request; 0 lets the kernel choose")                                        \
    X(MLA_BATCH_INVARIANT, batch_invariant, FLAG(false), "a request's bits ignore the batch")      \
    X(MLA_Q_FP8, q_fp8, CHOICE(Q_FP8_NEVER, "never", "always", "auto"),                            \
      "quantise q for an fp8 cache")
enum { MLA_DECODE_TENSORS(OP_CONSTANT) };
enum { MLA_DECODE_OPTIONS(OP_CONSTANT) };

typedef struct mla_cache {
    operand kv;    /* [pages, page_size, row], aligned; pages * page_size may be 0 */
    operand scale; /* fp8: a scalar. mxfp4: [pages, page_size, 18 or more] */
    int32_t pages, page_size;
} mla_cache;

typedef struct mla_decode_shape {
    kv_format format;
    kv_addressing addressing;
    dcd_dtype q_dtype; /* bf16, f16 or e4m3 */
    int32_t tokens, heads;
    int32_t batch; /* at least 1; equals `tokens` unless `ragged` */
    int32_t num_splits;
    q_fp8_mode q_fp8; /* never, unless q has 16 bits and the cache is fp8 */
    bool ragged;      /* there is a qo_indptr */
    bool causal, capped, batch_invariant;
} mla_decode_shape;

typedef struct mla_decode_args {
    mla_decode_shape shape;
    mla_cache cache;
    operand q; /* [T, H, 576], aligned */
    operand q_scale;
    operand qo_indptr, kv_indptr; /* [B + 1] */
    operand kv_lens;              /* [B] */
    /* kv_indices [index_entries], block_table [B, index_entries] or topk_indices [T,
     * index_entries]. For CSR without kv_indices it is absent and index_entries is `pages`. */
    operand index;
    int32_t index_entries;
    float sm_scale, logit_cap;
    operand out; /* [T, H, 512], aligned */
    operand lse; /* [T, H] */
} mla_decode_args;

#define MLA_APPEND_TENSORS(X)                                                                      \
    X(APPEND_ROWS, rows, 2, INPUT | ALIGNED, "[T, 576] bf16 or f16")                               \
    X(APPEND_SLOTS, slots, 1, INPUT | INDEX, "[T] cache rows; negative skips")                     \
    X(APPEND_KV, kv, 3, UPDATED | ALIGNED, "[pages, page_size, row]")                              \
    X(APPEND_KV_SCALE, kv_scale, 3, UPDATED | OPTIONAL | SCALAR,                                   \
      "fp8: scalar f32, read; mxfp4: written")
#define MLA_APPEND_OPTIONS(X)
enum { MLA_APPEND_TENSORS(OP_CONSTANT) };

typedef struct mla_append_shape {
    kv_format format;
    dcd_dtype rows_dtype; /* bf16 or f16, whatever the format */
} mla_append_shape;

typedef struct mla_append_args {
    mla_append_shape shape;
    mla_cache cache;
    operand rows;  /* [T, 576], aligned */
    operand slots; /* [T] */
    int32_t tokens;
} mla_append_args;

#endif
