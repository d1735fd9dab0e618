/* What a back end is given for each op, once op_check has accepted a call. docs/ops.md has the
 * meaning. Plain data that may be passed to a GPU kernel as it is.
 *
 * Each op has a `shape`, which is the key of the plan cache, and `args`, which add the addresses,
 * the strides and the extents that grow with the context. A plan sees the shape alone.
 *
 * A back end may rely on: all ranks as noted here; every tensor inside its buffer and aligned to
 * its element, or to 16 bytes (address and strides) where marked "aligned"; every extent below
 * 2^31 unless its type is int64_t; index tensors of at most MAX_INDEX_ENTRIES entries; no overlap
 * that the contract forbids; at least one output row. It may rely on no value inside a tensor. */
#ifndef DECODED_PROTO_OPS_ARGS_H
#define DECODED_PROTO_OPS_ARGS_H

#include <decoded/types.h>
#include <stdbool.h>

typedef struct operand {
    char *data;
    int64_t stride[4]; /* in BYTES, one an axis; 0 where the axis is broadcast or has one entry */
    dcd_dtype dtype;   /* DCD_NO_DTYPE: the call has no such tensor */
} operand;

enum {
    MAX_INDEX_ENTRIES = 1 << 28,
    MAX_BATCH = 65535,      /* requests of an MLA or GDN call; matrices (L) of a GEMV */
    MAX_TOKENS = 1 << 19,   /* T of an MLA or GDN call */
    MAX_REQUEST_TOKENS = 8, /* queries or speculative tokens of one request */
};

/* ---- mla_decode, mla_append ---- */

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

/* clang-format off */
enum {
    MLA_Q, MLA_Q_SCALE, MLA_KV, MLA_KV_SCALE, MLA_QO_INDPTR, MLA_KV_INDPTR, MLA_KV_INDICES,
    MLA_KV_LENS, MLA_BLOCK_TABLE, MLA_TOPK_INDICES, MLA_OUT, MLA_LSE,
};
enum {
    MLA_SM_SCALE, MLA_LOGIT_CAP, MLA_CAUSAL, MLA_NUM_SPLITS, MLA_BATCH_INVARIANT, MLA_Q_FP8,
};
/* clang-format on */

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

enum { APPEND_ROWS, APPEND_SLOTS, APPEND_KV, APPEND_KV_SCALE };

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

/* ---- quantize_fp8, copy ---- */

/* Two tensors of one shape as `count` runs of `length` contiguous elements. Run i has the
 * row-major coordinates of i in `shape`. Axes are merged wherever both tensors allow it. */
typedef struct run_layout {
    int32_t ndim; /* 0 for one run */
    int64_t shape[DCD_MAX_DIMS], src_stride[DCD_MAX_DIMS], dst_stride[DCD_MAX_DIMS]; /* bytes */
    int64_t count, length;
} run_layout;

enum { QUANTIZE_X, QUANTIZE_OUT, QUANTIZE_SCALE };

typedef struct quantize_fp8_shape {
    dcd_dtype x_dtype;
} quantize_fp8_shape;

typedef struct quantize_fp8_args {
    quantize_fp8_shape shape;
    const char *x;
    char *out;
    float *scale;
    run_layout runs;
} quantize_fp8_args;

enum { COPY_SRC, COPY_SRC_ROWS, COPY_DST_ROWS, COPY_DST };

typedef struct copy_shape {
    int32_t unit; /* 1, 2, 4, 8 or 16: divides every address, stride and run length */
} copy_shape;

typedef struct copy_args {
    copy_shape shape;
    operand src, dst;           /* only stride[0] is set */
    operand src_rows, dst_rows; /* [pairs] */
    int32_t pairs, src_count, dst_count;
    run_layout row; /* of one row; its elements are bytes */
} copy_args;

/* ---- nvfp4_gemv, gemv ---- */

enum { GEMV_MAX_TOKENS = 16, GEMV_GROUP = 16 };

/* gemv has the tensors before GEMV_W_SCALE and the options before GEMV_SCALE_LAYOUT. */
/* clang-format off */
enum {
    GEMV_W, GEMV_X, GEMV_ALPHA, GEMV_BIAS, GEMV_EXPERT_IDS, GEMV_OUT, GEMV_W_SCALE, GEMV_X_SCALE,
};
/* clang-format on */
enum { GEMV_OUT_DTYPE, GEMV_SCALE_LAYOUT };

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

/* ---- gdn_decode, gdn_conv ---- */

enum { GDN_HEAD = 128, GDN_MAX_HEADS = 1024, CONV_WIDTH = 4 };

typedef enum gdn_activation { GDN_SILU, GDN_SIGMOID } gdn_activation;

/* Both ops begin with the three index tensors and with first_live_slot. */
/* clang-format off */
enum {
    GDN_STATE_INDICES, GDN_CU_SEQLENS, GDN_NUM_ACCEPTED, GDN_MIXED_QKV, GDN_A, GDN_B, GDN_A_LOG,
    GDN_DT_BIAS, GDN_STATE, GDN_OUTPUT_GATE, GDN_NORM_WEIGHT, GDN_OUT,
};
/* clang-format on */
enum { GDN_FIRST_LIVE_SLOT, GDN_SCALE, GDN_NORM_EPS, GDN_ACTIVATION };
enum { CONV_X = GDN_NUM_ACCEPTED + 1, CONV_WEIGHT, CONV_BIAS, CONV_STATE, CONV_OUT };

typedef struct gdn_requests {
    operand state_indices; /* [B, S] */
    operand cu_seqlens;    /* [B + 1] */
    operand num_accepted;  /* [B] */
    int32_t batch;         /* at least 1 */
    int32_t width;         /* S */
    int32_t tokens;        /* T */
    int32_t slots;
    int32_t first_live_slot; /* 0 or more */
} gdn_requests;

typedef struct gdn_decode_shape {
    dcd_dtype state_dtype;
    int32_t key_heads, value_heads, batch, width;
    gdn_activation activation;
} gdn_decode_shape;

typedef struct gdn_decode_args {
    gdn_decode_shape shape;
    gdn_requests requests;
    operand mixed_qkv;      /* [T, (2H + HV) * 128], aligned */
    operand a, b;           /* [T, HV] */
    operand a_log, dt_bias; /* [HV] */
    operand state;          /* [slots, HV, 128, 128], aligned */
    operand output_gate;    /* [T, HV, 128], aligned */
    operand norm_weight;    /* [128], aligned */
    operand out;            /* [T, HV, 128], aligned */
    float scale, norm_eps;
} gdn_decode_args;

typedef struct gdn_conv_shape {
    int32_t channels, batch, width;
} gdn_conv_shape;

typedef struct gdn_conv_args {
    gdn_conv_shape shape;
    gdn_requests requests;
    operand x, out;     /* [T, C]; may be the same memory */
    operand weight;     /* [C, 4], bf16, f16 or f32 */
    operand bias;       /* [C], likewise */
    operand conv_state; /* [slots, S + 2 or more, C] */
} gdn_conv_args;

/* ---- All ops ---- */

typedef union op_shape {
    mla_decode_shape mla_decode;
    mla_append_shape mla_append;
    quantize_fp8_shape quantize_fp8;
    copy_shape copy;
    gemv_shape gemv;
    gdn_decode_shape gdn_decode;
    gdn_conv_shape gdn_conv;
} op_shape;

typedef union op_args {
    mla_decode_args mla_decode;
    mla_append_args mla_append;
    quantize_fp8_args quantize_fp8;
    copy_args copy;
    gemv_args gemv; /* nvfp4_gemv too */
    gdn_decode_args gdn_decode;
    gdn_conv_args gdn_conv;
} op_args;

/* A kernel reports bad_index with one plain 64-bit store to the call's fault word, which starts
 * as 0. `tensor` is the op's constant for it (MLA_KV_INDICES), `position` the row-major number of
 * the entry. Where several entries are wrong, any one of them may be named. */
#define FAULT_WORD(tensor, position, value)                                                        \
    ((uint64_t)((tensor) + 1) << 60 | (uint64_t)(uint32_t)(position) << 32 | (uint32_t)(value))

#endif
