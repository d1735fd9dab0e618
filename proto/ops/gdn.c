/* The shape checks of gdn_decode and gdn_conv. */
#include "proto/ops/check.h"

static dcd_code check_requests(const op_call *call, int tokens_from, dcd_error *error) {
    EXPECT(GDN_STATE_INDICES, ONLY(DCD_I32), "[B, S]", ANY, ANY);
    const int64_t batch = extent(call, GDN_STATE_INDICES, 0);
    const int64_t width = extent(call, GDN_STATE_INDICES, 1);
    if (batch > MAX_BATCH || width < 1 || width > MAX_REQUEST_TOKENS)
        REFUSE(GDN_STATE_INDICES, "[B, S] with B at most %d and S from 1 to %d", MAX_BATCH,
               MAX_REQUEST_TOKENS);
    EXPECT(GDN_CU_SEQLENS, ONLY(DCD_I32), "[B + 1]", batch + 1);
    EXPECT(GDN_NUM_ACCEPTED, ONLY(DCD_I32), "[B]", batch);
    if (extent(call, tokens_from, 0) > MAX_TOKENS)
        REFUSE(tokens_from, "at most %d tokens", MAX_TOKENS);
    return DCD_OK;
}

static gdn_requests requests_of(const op_call *call, int tokens_from, int state) {
    return (gdn_requests){
        .state_indices = operand_of(call, GDN_STATE_INDICES, 2),
        .cu_seqlens = operand_of(call, GDN_CU_SEQLENS, 1),
        .num_accepted = operand_of(call, GDN_NUM_ACCEPTED, 1),
        .batch = (int32_t)extent(call, GDN_STATE_INDICES, 0),
        .width = (int32_t)extent(call, GDN_STATE_INDICES, 1),
        .tokens = (int32_t)extent(call, tokens_from, 0),
        .slots = (int32_t)extent(call, state, 0),
        .first_live_slot = (int32_t)call->options[GDN_FIRST_LIVE_SLOT],
    };
}

/* 0 if the row is not whole heads. */
static int64_t key_heads(const op_call *call) {
    const int64_t keys = extent(call, GDN_MIXED_QKV, 1) - extent(call, GDN_STATE, 1) * GDN_HEAD;
    const int64_t pair = (int64_t)2 * GDN_HEAD;
    return keys > 0 && keys % pair == 0 ? keys / pair : 0;
}

dcd_code infer_gdn_decode(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(GDN_STATE, ONLY(DCD_F32) | ONLY(DCD_BF16), "[slots, HV, 128, 128]", ANY, ANY, GDN_HEAD,
           GDN_HEAD);
    const int64_t heads = extent(call, GDN_STATE, 1);
    if (heads < 1 || heads > GDN_MAX_HEADS) REFUSE(GDN_STATE, "1 to %d value heads", GDN_MAX_HEADS);
    EXPECT(GDN_MIXED_QKV, ONLY(DCD_BF16), "[T, (2H + HV) * 128]", ANY, ANY);
    if (key_heads(call) == 0 || heads % key_heads(call) != 0)
        REFUSE(GDN_MIXED_QKV, "[T, (2H + HV) * 128] with an H that divides the state's HV, %d",
               (int)heads);
    TRY(check_requests(call, GDN_MIXED_QKV, error));

    const int64_t tokens = extent(call, GDN_MIXED_QKV, 0);
    EXPECT(GDN_A, ONLY(DCD_BF16), "[T, HV]", tokens, heads);
    EXPECT(GDN_B, ONLY(DCD_BF16), "[T, HV]", tokens, heads);
    EXPECT(GDN_A_LOG, ONLY(DCD_F32), "[HV]", heads);
    EXPECT(GDN_DT_BIAS, FLOAT_TYPES, "[HV]", heads);
    EXPECT(GDN_OUTPUT_GATE, ONLY(DCD_BF16), "[T, HV, 128]", tokens, heads, GDN_HEAD);
    EXPECT(GDN_NORM_WEIGHT, ONLY(DCD_BF16) | ONLY(DCD_F32), "[128]", GDN_HEAD);
    outputs[GDN_OUT] = dcd_dense(DCD_BF16, DIMS(tokens, heads, GDN_HEAD));
    return DCD_OK;
}

dcd_code bind_gdn_decode(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    gdn_decode_args *args = &checked->args.gdn_decode;
    args->requests = requests_of(call, GDN_MIXED_QKV, GDN_STATE);
    args->mixed_qkv = operand_of(call, GDN_MIXED_QKV, 2);
    args->a = operand_of(call, GDN_A, 2);
    args->b = operand_of(call, GDN_B, 2);
    args->a_log = operand_of(call, GDN_A_LOG, 1);
    args->dt_bias = operand_of(call, GDN_DT_BIAS, 1);
    args->state = operand_of(call, GDN_STATE, 4);
    args->output_gate = operand_of(call, GDN_OUTPUT_GATE, 3);
    args->norm_weight = operand_of(call, GDN_NORM_WEIGHT, 1);
    args->out = operand_of(call, GDN_OUT, 3);
    args->scale = (float)call->options[GDN_SCALE];
    args->norm_eps = (float)call->options[GDN_NORM_EPS];

    gdn_decode_shape *shape = &args->shape;
    shape->state_dtype = args->state.dtype;
    shape->key_heads = (int32_t)key_heads(call);
    shape->value_heads = (int32_t)extent(call, GDN_STATE, 1);
    shape->batch = args->requests.batch;
    shape->width = args->requests.width;
    shape->activation = (gdn_activation)call->options[GDN_ACTIVATION];

    const double slot = (double)shape->value_heads * GDN_HEAD * GDN_HEAD *
                        (double)dcd_dtype_size(shape->state_dtype);
    const double rest = bytes_of(call, GDN_MIXED_QKV) + 2 * bytes_of(call, GDN_OUT);
    checked->empty = shape->batch == 0 || args->requests.tokens == 0;
    checked->bytes = checked->work = slot * (shape->batch + args->requests.tokens) + rest;
    return DCD_OK;
}

dcd_code infer_gdn_conv(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(CONV_X, ONLY(DCD_BF16), "[T, C]", ANY, ANY);
    TRY(check_requests(call, CONV_X, error));
    const int64_t channels = extent(call, CONV_X, 1);
    const int64_t rows = extent(call, GDN_STATE_INDICES, 1) + CONV_WIDTH - 2;
    EXPECT(CONV_WEIGHT, FLOAT_TYPES, "[C, 4]", channels, CONV_WIDTH);
    EXPECT(CONV_BIAS, FLOAT_TYPES, "[C]", channels);
    EXPECT(CONV_STATE, ONLY(DCD_BF16), "[slots, S + 2 or more, C]", ANY, ANY, channels);
    if (extent(call, CONV_STATE, 1) < rows)
        REFUSE(CONV_STATE, "S + 2 = %d rows or more in a slot", (int)rows);
    outputs[CONV_OUT] = dcd_dense(DCD_BF16, DIMS(extent(call, CONV_X, 0), channels));
    return DCD_OK;
}

dcd_code bind_gdn_conv(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    gdn_conv_args *args = &checked->args.gdn_conv;
    args->requests = requests_of(call, CONV_X, CONV_STATE);
    args->x = operand_of(call, CONV_X, 2);
    args->out = operand_of(call, CONV_OUT, 2);
    args->weight = operand_of(call, CONV_WEIGHT, 2);
    args->bias = operand_of(call, CONV_BIAS, 1);
    args->conv_state = operand_of(call, CONV_STATE, 3);
    args->shape.channels = (int32_t)extent(call, CONV_X, 1);
    args->shape.batch = args->requests.batch;
    args->shape.width = args->requests.width;

    const double row = args->shape.channels * (double)dcd_dtype_size(DCD_BF16);
    checked->empty = args->shape.batch == 0 || bytes_of(call, CONV_X) == 0;
    /* A request reads 3 rows of its slot and writes 2, and one more for each token. */
    checked->bytes = checked->work = row * (5.0 * args->shape.batch + 3.0 * args->requests.tokens);
    return DCD_OK;
}
