/* Every op's tensors and options, declared once. The codec, the checks, the stats, the command line
 * and the bindings all follow from this table. */
#include "proto/ops/check.h"

#include <float.h>
#include <math.h>

#define IN(name, help)                                                                             \
    { name, DCD_INPUT, 0, help }
#define MAYBE(name, help)                                                                          \
    { name, DCD_INPUT, 1, help }
#define OUT(name, help)                                                                            \
    { name, DCD_OUTPUT, 0, help }
#define UPDATED(name, help)                                                                        \
    { name, DCD_UPDATED, 0, help }

#define FLOAT(name, initial, least, help)                                                          \
    { name, DCD_OPTION_FLOAT, initial, least, FLT_MAX, NULL, help }
#define COUNT(name, initial, help)                                                                 \
    { name, DCD_OPTION_INT, initial, 0, INT32_MAX, NULL, help }
#define FLAG(name, initial, help)                                                                  \
    { name, DCD_OPTION_BOOL, initial, 0, 1, NULL, help }
#define CHOICE(name, initial, help, ...)                                                           \
    { name, DCD_OPTION_CHOICE, initial, 0, 0, (const char *const[]){__VA_ARGS__, NULL}, help }

static const dcd_tensor_info mla_decode_tensors[] = {
    [MLA_Q] = IN("q", "[T, H, 576] bf16, f16 or e4m3"),
    [MLA_Q_SCALE] = MAYBE("q_scale", "scalar f32, with an e4m3 q"),
    [MLA_KV] = IN("kv", "[pages, page_size, row]; its dtype and row give the format"),
    [MLA_KV_SCALE] = MAYBE("kv_scale", "fp8: scalar f32; mxfp4: e8m0 [pages, page_size, 18]"),
    [MLA_QO_INDPTR] = MAYBE("qo_indptr", "[B + 1] each request's queries; default one each"),
    [MLA_KV_INDPTR] = MAYBE("kv_indptr", "[B + 1] each request's range of kv_indices"),
    [MLA_KV_INDICES] = MAYBE("kv_indices", "pages; default the range itself"),
    [MLA_KV_LENS] = MAYBE("kv_lens", "[B] lengths in tokens"),
    [MLA_BLOCK_TABLE] = MAYBE("block_table", "[B, max_pages] pages"),
    [MLA_TOPK_INDICES] = MAYBE("topk_indices", "[T, k] cache rows; negative means none"),
    [MLA_OUT] = OUT("out", "[T, H, 512] f16 if q is, else bf16"),
    [MLA_LSE] = {"lse", DCD_OUTPUT, 1, "[T, H] f32, natural log of the softmax's sum"},
};
static const dcd_option_info mla_decode_options[] = {
    [MLA_SM_SCALE] = FLOAT("sm_scale", 1.0 / 24, -FLT_MAX, "multiplies the scores"),
    [MLA_LOGIT_CAP] = FLOAT("logit_cap", 0, -FLT_MAX, "if positive, a tanh cap on the scores"),
    [MLA_CAUSAL] = FLAG("causal", 1, "a query sees no row after its own"),
    [MLA_NUM_SPLITS] = COUNT("num_splits", 0, "most splits of a request; 0 lets the kernel choose"),
    [MLA_BATCH_INVARIANT] = FLAG("batch_invariant", 0, "a request's bits ignore the batch"),
    [MLA_Q_FP8] =
        CHOICE("q_fp8", Q_FP8_NEVER, "quantise q for an fp8 cache", "never", "always", "auto"),
};

static const dcd_tensor_info mla_append_tensors[] = {
    [APPEND_ROWS] = IN("rows", "[T, 576] bf16 or f16"),
    [APPEND_SLOTS] = IN("slots", "[T] cache rows; negative skips"),
    [APPEND_KV] = UPDATED("kv", "[pages, page_size, row]"),
    [APPEND_KV_SCALE] = {"kv_scale", DCD_UPDATED, 1, "fp8: scalar f32, read; mxfp4: written"},
};

static const dcd_tensor_info quantize_fp8_tensors[] = {
    [QUANTIZE_X] = IN("x", "bf16 or f16, of any shape"),
    [QUANTIZE_OUT] = OUT("out", "e4m3, of x's shape"),
    [QUANTIZE_SCALE] = OUT("scale", "scalar f32"),
};

static const dcd_tensor_info gemv_tensors[] = {
    [GEMV_W] = IN("w", "[E, M, K] weights; in nvfp4_gemv a row is K/2 bytes"),
    [GEMV_X] = IN("x", "[L or 1, N, K] activations, N at most 16"),
    [GEMV_ALPHA] = MAYBE("alpha", "f32 scalar, [E, 1] or [E, M]; multiplies"),
    [GEMV_BIAS] = MAYBE("bias", "[E, M] f32, bf16 or f16"),
    [GEMV_EXPERT_IDS] = MAYBE("expert_ids", "[L] matrices; negative gives zeros"),
    [GEMV_OUT] = OUT("out", "[L, N, M]"),
    [GEMV_W_SCALE] = IN("w_scale", "[E, M, K/16] e4m3"),
    [GEMV_X_SCALE] = MAYBE("x_scale", "[L or 1, N, K/16] e4m3, with an NVFP4 x"),
};
static const dcd_option_info gemv_options[] = {
    [GEMV_OUT_DTYPE] =
        CHOICE("out_dtype", NAN, "default: x's type, f16 for NVFP4", "f16", "bf16", "f32"),
    [GEMV_SCALE_LAYOUT] = CHOICE("scale_layout", 0, "of both scale tensors", "plain", "blocked"),
};

static const dcd_tensor_info copy_tensors[] = {
    [COPY_SRC] = IN("src", "rows along the first axis; may be dst"),
    [COPY_SRC_ROWS] = MAYBE("src_rows", "[pairs]; negative writes zeros"),
    [COPY_DST_ROWS] = MAYBE("dst_rows", "[pairs]; negative skips"),
    [COPY_DST] = UPDATED("dst", "of src's dtype and row shape"),
};

#define GDN_INDEX_TENSORS                                                                          \
    [GDN_STATE_INDICES] = IN("state_indices", "[B, S] slots"),                                     \
    [GDN_CU_SEQLENS] = IN("cu_seqlens", "[B + 1] each request's tokens"),                          \
    [GDN_NUM_ACCEPTED] = IN("num_accepted_tokens", "[B] from 1 to S")

static const dcd_tensor_info gdn_decode_tensors[] = {
    GDN_INDEX_TENSORS,
    [GDN_MIXED_QKV] = IN("mixed_qkv", "[T, (2H + HV) * 128] bf16"),
    [GDN_A] = IN("a", "[T, HV] bf16"),
    [GDN_B] = IN("b", "[T, HV] bf16"),
    [GDN_A_LOG] = IN("a_log", "[HV] f32"),
    [GDN_DT_BIAS] = IN("dt_bias", "[HV] f32, bf16 or f16"),
    [GDN_STATE] = UPDATED("state", "[slots, HV, 128, 128] f32 or bf16"),
    [GDN_OUTPUT_GATE] = IN("output_gate", "[T, HV, 128] bf16"),
    [GDN_NORM_WEIGHT] = IN("norm_weight", "[128] bf16 or f32"),
    [GDN_OUT] = OUT("out", "[T, HV, 128] bf16"),
};
static const dcd_tensor_info gdn_conv_tensors[] = {
    GDN_INDEX_TENSORS,
    [CONV_X] = IN("x", "[T, C] bf16"),
    [CONV_WEIGHT] = IN("weight", "[C, 4] bf16, f16 or f32"),
    [CONV_BIAS] = MAYBE("bias", "[C] bf16, f16 or f32"),
    [CONV_STATE] = UPDATED("conv_state", "[slots, S + 2 or more, C] bf16"),
    [CONV_OUT] = OUT("out", "[T, C] bf16; may be x"),
};
static const dcd_option_info gdn_options[] = {
    [GDN_FIRST_LIVE_SLOT] = COUNT("first_live_slot", 1, "slots below it are padding"),
    [GDN_SCALE] = FLOAT("scale", M_SQRT1_2 / 8, -FLT_MAX, "multiplies the normalised q"),
    [GDN_NORM_EPS] = FLOAT("norm_eps", 1e-6, 0, "of the output's RMS norm"),
    [GDN_ACTIVATION] = CHOICE("activation", GDN_SILU, "of the output gate", "silu", "sigmoid"),
};

#define TENSORS(array) .tensors = (array), .tensor_count = COUNT_OF(array)
#define OPTIONS(array) .options = (array), .option_count = COUNT_OF(array)
#define CHECK(name) .infer = infer_##name, .bind = bind_##name, .shape_size = sizeof(name##_shape)

const op_info op_table[OP_COUNT] = {
    [OP_MLA_DECODE] = {"mla_decode", "multi-head latent attention over a paged cache",
                       TENSORS(mla_decode_tensors), OPTIONS(mla_decode_options), CHECK(mla_decode)},
    [OP_MLA_APPEND] = {"mla_append", "write rows into an MLA cache, in its format",
                       TENSORS(mla_append_tensors), CHECK(mla_append)},
    [OP_QUANTIZE_FP8] = {"quantize_fp8", "quantise a tensor to e4m3 with one scale",
                         TENSORS(quantize_fp8_tensors), CHECK(quantize_fp8)},
    [OP_NVFP4_GEMV] = {"nvfp4_gemv", "multiply 1 to 16 tokens by NVFP4 weights",
                       TENSORS(gemv_tensors), OPTIONS(gemv_options), CHECK(gemv)},
    [OP_GEMV] = {"gemv", "multiply 1 to 16 tokens by 16-bit weights", .tensors = gemv_tensors,
                 .tensor_count = GEMV_W_SCALE, .options = gemv_options,
                 .option_count = GEMV_SCALE_LAYOUT, CHECK(gemv)},
    [OP_COPY] = {"copy", "copy or zero rows, such as state slots and cache pages",
                 TENSORS(copy_tensors), CHECK(copy),
                 .may_coincide = 1U << COPY_SRC | 1U << COPY_DST},
    [OP_GDN_DECODE] = {"gdn_decode", "the Gated DeltaNet step with its gated RMS norm",
                       TENSORS(gdn_decode_tensors), OPTIONS(gdn_options), CHECK(gdn_decode)},
    [OP_GDN_CONV] = {"gdn_conv", "the causal convolution before gdn_decode",
                     TENSORS(gdn_conv_tensors), .options = gdn_options, .option_count = GDN_SCALE,
                     CHECK(gdn_conv), .may_coincide = 1U << CONV_X | 1U << CONV_OUT},
};
