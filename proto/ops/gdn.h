/* gdn_decode and gdn_conv: the Gated DeltaNet step, and the convolution before it. */
#ifndef DECODED_PROTO_OPS_GDN_H
#define DECODED_PROTO_OPS_GDN_H

#include "proto/ops/declare.h"

enum { GDN_HEAD = 128, GDN_MAX_HEADS = 1024, GDN_MAX_DRAFTS = 16, CONV_WIDTH = 4 };

/* A head's log holds the inputs of tokens that its state has not yet taken in, as rows of GDN_HEAD
 * bf16 values: their k, their v, and one row of notes. */
enum { LOG_TOKENS = 16, LOG_K = 0, LOG_V = LOG_TOKENS, LOG_NOTES = 2 * LOG_TOKENS, LOG_ROWS };
/* The notes: each token's a and b, then the number of tokens, and that of drafts after them. */
enum { LOG_A = 0, LOG_B = LOG_TOKENS, LOG_KEPT = 2 * LOG_TOKENS, LOG_DRAFTS };

typedef enum gdn_activation { GDN_SILU, GDN_SIGMOID } gdn_activation;

/* Both ops begin with the three index tensors and with first_live_slot. */
#define GDN_REQUEST_TENSORS(X)                                                                     \
    X(GDN_STATE_INDICES, state_indices, 2, INPUT | INDEX, "[B] or [B, S] slots")                   \
    X(GDN_CU_SEQLENS, cu_seqlens, 1, INPUT | INDEX, "[B + 1] each request's tokens")               \
    X(GDN_NUM_ACCEPTED, num_accepted_tokens, 1, INPUT | OPTIONAL | INDEX,                          \
      "[B] from 1 to S; with it, tokens are drafts")
#define GDN_CONV_OPTIONS(X)                                                                        \
    X(GDN_FIRST_LIVE_SLOT, first_live_slot, WHOLE(1, 0, INT32_MAX), "slots below it are padding")

#define GDN_DECODE_TENSORS(X)                                                                      \
    GDN_REQUEST_TENSORS(X)                                                                         \
    X(GDN_MIXED_QKV, mixed_qkv, 2, INPUT | ALIGNED, "[T, (2H + HV) * 128] bf16")                   \
    X(GDN_A, a, 2, INPUT, "[T, HV] bf16")                                                          \
    X(GDN_B, b, 2, INPUT, "[T, HV] bf16")                                                          \
    X(GDN_A_LOG, a_log, 1, INPUT | WEIGHT, "[HV] f32, bf16 or f16")                                \
    X(GDN_DT_BIAS, dt_bias, 1, INPUT | WEIGHT, "[HV] f32, bf16 or f16")                            \
    X(GDN_STATE, state, 4, UPDATED | ALIGNED, "[slots, HV, 128, 128] f32, bf16 or f16")            \
    X(GDN_OUTPUT_GATE, output_gate, 3, INPUT | ALIGNED, "[T, HV, 128] bf16")                       \
    X(GDN_NORM_WEIGHT, norm_weight, 1, INPUT | WEIGHT | ALIGNED, "[128] f32, bf16 or f16")         \
    X(GDN_OUT, out, 3, OUTPUT | ALIGNED, "[T, HV, 128] bf16")                                      \
    X(GDN_CONV_WEIGHT, conv_weight, 2, INPUT | OPTIONAL | WEIGHT,                                  \
      "gdn_conv's weight, to run it first")                                                        \
    X(GDN_CONV_BIAS, conv_bias, 1, INPUT | OPTIONAL | WEIGHT, "gdn_conv's bias")                   \
    X(GDN_CONV_STATE, conv_state, 3, UPDATED | OPTIONAL, "gdn_conv's conv_state")                  \
    X(GDN_LOG, log, 4, UPDATED | OPTIONAL | ALIGNED, "[slots, HV, 33, 128] bf16; zeros are empty")
#define GDN_DECODE_OPTIONS(X)                                                                      \
    GDN_CONV_OPTIONS(X)                                                                            \
    X(GDN_SCALE, scale, NUMBER(M_SQRT1_2 / 8, -FLT_MAX), "multiplies the normalised q")            \
    X(GDN_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of the output's RMS norm")                         \
    X(GDN_ACTIVATION, activation, CHOICE(GDN_SILU, "silu", "sigmoid"), "of the output gate")       \
    X(GDN_LOG_BATCH, log_batch, WHOLE(0, 0, INT32_MAX),                                            \
      "a smaller batch with no drafts empties its logs")
enum { GDN_DECODE_TENSORS(OP_CONSTANT) };
enum { GDN_DECODE_OPTIONS(OP_CONSTANT) };

#define CONV_TENSORS(X)                                                                            \
    X(CONV_X, x, 2, INPUT, "[T, C] bf16")                                                          \
    X(CONV_WEIGHT, weight, 2, INPUT | WEIGHT, "[C, 4] or [C, 1, 4] bf16, f16 or f32")              \
    X(CONV_BIAS, bias, 1, INPUT | OPTIONAL | WEIGHT, "[C] bf16, f16 or f32")                       \
    X(CONV_STATE, conv_state, 3, UPDATED, "[slots, rows, C] or [slots, C, rows] bf16")             \
    X(CONV_OUT, out, 2, OUTPUT | MAY_BE(CONV_X), "[T, C] bf16; may be x")
#define GDN_CONV_TENSORS(X) GDN_REQUEST_TENSORS(X) CONV_TENSORS(X)
enum { CONV_LAST_SHARED = GDN_NUM_ACCEPTED, CONV_TENSORS(OP_CONSTANT) };

typedef struct gdn_requests {
    operand state_indices; /* [B, columns] */
    operand cu_seqlens;    /* [B + 1] */
    operand num_accepted;  /* [B]; if absent, 1 for all */
    int32_t batch;         /* at least 1 */
    int32_t columns;
    int32_t width;       /* S: the most that can be accepted */
    int32_t most_tokens; /* of one request */
    int32_t tokens;      /* T */
    int32_t slots;
    int32_t first_live_slot; /* 0 or more */
    bool drafts;             /* there is num_accepted */
    bool slot_for_each;      /* token. Otherwise a request uses its first slot alone */
} gdn_requests;

/* The convolution's own tensors. */
typedef struct gdn_filter {
    operand weight; /* [C, 4], bf16, f16 or f32 */
    operand bias;   /* [C], likewise */
    operand state;  /* [slots, S + 2 or more, C], with any stride between channels */
} gdn_filter;

typedef struct gdn_decode_shape {
    dcd_dtype state_dtype;
    int32_t key_heads, value_heads, batch, width;
    int32_t tokens; /* T, or 0 with a slot for each token */
    gdn_activation activation;
    bool convolves;
    bool logs; /* there is a log, and the call's tokens stay in it */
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
    operand log;       /* [slots, HV, LOG_ROWS, 128], aligned; never with a slot for each token */
    gdn_filter filter; /* if it convolves, which it never does with drafts */
    float scale, norm_eps;
} gdn_decode_args;

typedef struct gdn_conv_shape {
    int32_t channels, batch;
} gdn_conv_shape;

typedef struct gdn_conv_args {
    gdn_conv_shape shape;
    gdn_requests requests;
    operand x, out; /* [T, C]; may be the same memory */
    gdn_filter filter;
} gdn_conv_args;

static inline int32_t gdn_channels(const gdn_decode_shape *shape) {
    return (2 * shape->key_heads + shape->value_heads) * GDN_HEAD;
}

/* The convolution of a gdn_decode call as a call of its own, into dense rows at `out`. */
static inline gdn_conv_args gdn_conv_of(const gdn_decode_args *args, char *out) {
    const int32_t channels = gdn_channels(&args->shape);
    const gdn_conv_args conv = {{channels, args->shape.batch},
                                args->requests,
                                args->mixed_qkv,
                                {out, {2 * (int64_t)channels, 2}, DCD_BF16},
                                args->filter};
    return conv;
}

#endif
