/* gdn_decode and gdn_conv: the Gated DeltaNet step, and the convolution before it. */
#ifndef DECODED_PROTO_OPS_GDN_H
#define DECODED_PROTO_OPS_GDN_H

#include "proto/ops/declare.h"

enum { GDN_HEAD = 128, GDN_MAX_HEADS = 1024, CONV_WIDTH = 4 };

typedef enum gdn_activation { GDN_SILU, GDN_SIGMOID } gdn_activation;

/* Both ops begin with the three index tensors and with first_live_slot. */
#define GDN_REQUEST_TENSORS(X)                                                                     \
    X(GDN_STATE_INDICES, state_indices, 2, INPUT | INDEX, "[B, S] slots")                          \
    X(GDN_CU_SEQLENS, cu_seqlens, 1, INPUT | INDEX, "[B + 1] each request's tokens")               \
    X(GDN_NUM_ACCEPTED, num_accepted_tokens, 1, INPUT | INDEX, "[B] from 1 to S")
#define GDN_CONV_OPTIONS(X)                                                                        \
    X(GDN_FIRST_LIVE_SLOT, first_live_slot, WHOLE(1, 0, INT32_MAX), "slots below it are padding")

#define GDN_DECODE_TENSORS(X)                                                                      \
    GDN_REQUEST_TENSORS(X)                                                                         \
    X(GDN_MIXED_QKV, mixed_qkv, 2, INPUT | ALIGNED, "[T, (2H + HV) * 128] bf16")                   \
    X(GDN_A, a, 2, INPUT, "[T, HV] bf16")                                                          \
    X(GDN_B, b, 2, INPUT, "[T, HV] bf16")                                                          \
    X(GDN_A_LOG, a_log, 1, INPUT | WEIGHT, "[HV] f32")                                             \
    X(GDN_DT_BIAS, dt_bias, 1, INPUT | WEIGHT, "[HV] f32, bf16 or f16")                            \
    X(GDN_STATE, state, 4, UPDATED | ALIGNED, "[slots, HV, 128, 128] f32 or bf16")                 \
    X(GDN_OUTPUT_GATE, output_gate, 3, INPUT | ALIGNED, "[T, HV, 128] bf16")                       \
    X(GDN_NORM_WEIGHT, norm_weight, 1, INPUT | WEIGHT | ALIGNED, "[128] bf16 or f32")              \
    X(GDN_OUT, out, 3, OUTPUT | ALIGNED, "[T, HV, 128] bf16")
#define GDN_DECODE_OPTIONS(X)                                                                      \
    GDN_CONV_OPTIONS(X)                                                                            \
    X(GDN_SCALE, scale, NUMBER(M_SQRT1_2 / 8, -FLT_MAX), "multiplies the normalised q")            \
    X(GDN_NORM_EPS, norm_eps, NUMBER(1e-6, 0), "of the output's RMS norm")                         \
    X(GDN_ACTIVATION, activation, CHOICE(GDN_SILU, "silu", "sigmoid"), "of the output gate")
enum { GDN_DECODE_TENSORS(OP_CONSTANT) };
enum { GDN_DECODE_OPTIONS(OP_CONSTANT) };

#define CONV_TENSORS(X)                                                                            \
    X(CONV_X, x, 2, INPUT, "[T, C] bf16")                                                          \
    X(CONV_WEIGHT, weight, 2, INPUT | WEIGHT, "[C, 4] bf16, f16 or f32")                           \
    X(CONV_BIAS, bias, 1, INPUT | OPTIONAL | WEIGHT, "[C] bf16, f16 or f32")                       \
    X(CONV_STATE, conv_state, 3, UPDATED, "[slots, S + 2 or more, C] bf16")                        \
    X(CONV_OUT, out, 2, OUTPUT | MAY_BE(CONV_X), "[T, C] bf16; may be x")
#define GDN_CONV_TENSORS(X) GDN_REQUEST_TENSORS(X) CONV_TENSORS(X)
enum { CONV_LAST_SHARED = GDN_NUM_ACCEPTED, CONV_TENSORS(OP_CONSTANT) };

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

#endif
