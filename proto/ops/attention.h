/* What mla_decode and gqa_decode both come to: attention over a paged cache. MLA has one KV head,
 * whose values are the start of its keys. GQA has several, and a cache of values beside the keys.
 */
#ifndef DECODED_PROTO_OPS_ATTENTION_H
#define DECODED_PROTO_OPS_ATTENTION_H

#include "proto/ops/declare.h"

/* Where kv_indptr falls, requests can name the same entries again and again. If the requests whose
 * own ranges are valid name more than this many times `index_entries` pages in all, every request
 * offends. That keeps the work within the cap. */
enum { MLA_MAX_REUSE = 4 };
/* However many entries there are, a CSR request may have this many queries. */
enum { MLA_LEAST_QUERY_LIMIT = 8 };

typedef enum kv_format { KV_BF16, KV_F16, KV_FP8, KV_MXFP4, KV_FP8_DS } kv_format;
typedef enum kv_addressing { KV_CSR, KV_TABLE, KV_TOPK } kv_addressing;
typedef enum q_fp8_mode { Q_FP8_NEVER, Q_FP8_ALWAYS, Q_FP8_AUTO } q_fp8_mode;

typedef struct paged_cache {
    operand kv;    /* [pages, page_size, KV heads, row], aligned; pages * page_size may be 0 */
    operand scale; /* fp8: a scalar. mxfp4: [pages, page_size, 18 or more] */
    int32_t pages, page_size, row_bytes;
} paged_cache;

typedef struct attention_shape {
    kv_format format;
    kv_addressing addressing;
    dcd_dtype q_dtype; /* bf16, f16 or e4m3 */
    int32_t tokens;
    int32_t heads, kv_heads;            /* `heads` of a query share each KV head */
    int32_t key_columns, value_columns; /* of a head */
    int32_t batch;                      /* at least 1; equals `tokens` unless `ragged` */
    int32_t num_splits;
    q_fp8_mode q_fp8; /* never, unless q has 16 bits and the cache is fp8 */
    bool ragged;      /* there is a qo_indptr */
    bool causal, capped, batch_invariant;
    bool untyped_fp8; /* e4m3 came as u8 */
} attention_shape;

typedef struct attention_args {
    attention_shape shape;
    paged_cache cache;
    operand q; /* [T, kv_heads * heads, key_columns], aligned */
    operand q_scale;
    operand qo_indptr, kv_indptr; /* [B + 1] */
    operand kv_lens;              /* [B] */
    /* kv_indices [index_entries], block_table [B, index_entries] or topk_indices [T,
     * index_entries]. For CSR without kv_indices it is absent and index_entries is `pages`. */
    operand index;
    int32_t index_entries;
    int32_t most_queries; /* of one request */
    struct {
        uint8_t qo_indptr, kv_indptr, kv_lens, index;
    } number; /* the op's constant for each index tensor */
    float sm_scale, logit_cap;
    operand out; /* [T, kv_heads * heads, value_columns], aligned */
    operand lse; /* [T, heads] */
    /* GQA only. */
    char *values;             /* laid out as cache.kv */
    const float *value_scale; /* with fp8 */
    operand gate;             /* as `out` */
} attention_args;

#endif
