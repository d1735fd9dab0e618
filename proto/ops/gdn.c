/* The shape checks of gdn_decode and gdn_conv. */
#include "proto/ops/check.h"

#include <sys/param.h>

static int rank_of(const op_call *call, int index) { return layout_of(call, index)->ndim; }

static dcd_code check_requests(const op_call *call, int tokens_from, dcd_error *error) {
    if (rank_of(call, GDN_STATE_INDICES) == 1) {
        EXPECT(GDN_STATE_INDICES, ONLY(DCD_I32), "[B]", ANY);
    } else {
        EXPECT(GDN_STATE_INDICES, ONLY(DCD_I32), "[B] or [B, S]", ANY, ANY);
        TRY(expect_presence(call, GDN_NUM_ACCEPTED, true, "state_indices of [B, S]", error));
    }
    const int64_t batch = extent(call, GDN_STATE_INDICES, 0);
    const int64_t columns = extent(call, GDN_STATE_INDICES, 1);
    if (batch > MAX_BATCH || columns < 1 || columns > GDN_MAX_DRAFTS)
        REFUSE(GDN_STATE_INDICES, "[B] or [B, S] with B at most %d and S from 1 to %d", MAX_BATCH,
               GDN_MAX_DRAFTS);
    EXPECT(GDN_CU_SEQLENS, ONLY(DCD_I32), "[B + 1]", batch + 1);
    EXPECT(GDN_NUM_ACCEPTED, ONLY(DCD_I32), "[B]", batch);
    if (extent(call, tokens_from, 0) > MAX_TOKENS)
        REFUSE(tokens_from, "at most %d tokens", MAX_TOKENS);
    return DCD_OK;
}

/* `room` is how many drafts one slot can hold. */
static gdn_requests requests_of(const op_call *call, int tokens_from, int state, int64_t room) {
    const bool flat = rank_of(call, GDN_STATE_INDICES) == 1;
    const bool drafts = has(call, GDN_NUM_ACCEPTED);
    const int32_t columns = (int32_t)extent(call, GDN_STATE_INDICES, 1);
    const int32_t width = flat && drafts ? (int32_t)MIN(room, GDN_MAX_DRAFTS) : columns;
    return (gdn_requests){
        .state_indices = operand_of(call, GDN_STATE_INDICES, flat ? 1 : 2),
        .cu_seqlens = operand_of(call, GDN_CU_SEQLENS, 1),
        .num_accepted = operand_of(call, GDN_NUM_ACCEPTED, 1),
        .batch = (int32_t)extent(call, GDN_STATE_INDICES, 0),
        .columns = columns,
        .width = width,
        .most_tokens = drafts ? width : MAX_TOKENS,
        .tokens = (int32_t)extent(call, tokens_from, 0),
        .slots = (int32_t)extent(call, state, 0),
        .first_live_slot = (int32_t)call->options[GDN_FIRST_LIVE_SLOT],
        .drafts = drafts,
        .slot_for_each = call->op == OP_GDN_DECODE && drafts && !has(call, GDN_LOG),
    };
}

/* In both ops the convolution's weight, bias and state follow each other. */
enum { FILTER_BIAS = CONV_BIAS - CONV_WEIGHT, FILTER_STATE = CONV_STATE - CONV_WEIGHT };

/* Which axis of the convolution's state has its rows. */
static int row_axis(const op_call *call, int state, int64_t channels) {
    return extent(call, state, 2) != channels && extent(call, state, 1) == channels ? 2 : 1;
}

static dcd_code check_filter(const op_call *call, int weight, int64_t slots, int64_t channels,
                             dcd_error *error) {
    const int state = weight + FILTER_STATE;
    const int64_t rows = extent(call, GDN_STATE_INDICES, 1) + CONV_WIDTH - 2;
    if (rank_of(call, weight) == 3)
        EXPECT(weight, FLOAT_TYPES, "[C, 1, 4]", channels, 1, CONV_WIDTH);
    else
        EXPECT(weight, FLOAT_TYPES, "[C, 4]", channels, CONV_WIDTH);
    EXPECT(weight + FILTER_BIAS, FLOAT_TYPES, "[C]", channels);
    if (row_axis(call, state, channels) == 2)
        EXPECT(state, ONLY(DCD_BF16), "[slots, C, S + 2 or more]", slots, channels, ANY);
    else
        EXPECT(state, ONLY(DCD_BF16), "[slots, S + 2 or more, C]", slots, ANY, channels);
    if (extent(call, state, row_axis(call, state, channels)) < rows)
        REFUSE(state, "S + 2 = %d rows or more in a slot", (int)rows);
    return DCD_OK;
}

static gdn_filter filter_of(const op_call *call, int weight, int64_t channels) {
    const operand state = operand_of(call, weight + FILTER_STATE, 3);
    const int rows = row_axis(call, weight + FILTER_STATE, channels);
    return (gdn_filter){
        operand_of(call, weight, rank_of(call, weight)),
        operand_of(call, weight + FILTER_BIAS, 1),
        {state.data, {state.stride[0], state.stride[rows], state.stride[3 - rows]}, state.dtype}};
}

/* 0 if the row is not whole heads. */
static int64_t key_heads(const op_call *call) {
    const int64_t keys = extent(call, GDN_MIXED_QKV, 1) - extent(call, GDN_STATE, 1) * GDN_HEAD;
    const int64_t pair = (int64_t)2 * GDN_HEAD;
    return keys > 0 && keys % pair == 0 ? keys / pair : 0;
}

/* The convolution and the log. */
static dcd_code check_forms(const op_call *call, dcd_error *error) {
    const int64_t slots = extent(call, GDN_STATE, 0);
    EXPECT(GDN_LOG, ONLY(DCD_BF16), "[slots, HV, 33, 128]", slots, extent(call, GDN_STATE, 1),
           LOG_ROWS, GDN_HEAD);
    if (has(call, GDN_LOG) && rank_of(call, GDN_STATE_INDICES) != 1)
        REFUSE(GDN_STATE_INDICES, "[B] with a log, which holds the drafts");
    if (!has(call, GDN_CONV_WEIGHT) && !has(call, GDN_CONV_BIAS) && !has(call, GDN_CONV_STATE))
        return DCD_OK;
    TRY(expect_presence(call, GDN_CONV_WEIGHT, true, "a convolution", error));
    TRY(expect_presence(call, GDN_CONV_STATE, true, "a convolution", error));
    if (has(call, GDN_NUM_ACCEPTED))
        REFUSE(GDN_CONV_WEIGHT, "a call without num_accepted_tokens; for drafts, use gdn_conv");
    return check_filter(call, GDN_CONV_WEIGHT, slots, extent(call, GDN_MIXED_QKV, 1), error);
}

dcd_code infer_gdn_decode(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(GDN_STATE, FLOAT_TYPES, "[slots, HV, 128, 128]", ANY, ANY, GDN_HEAD, GDN_HEAD);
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
    EXPECT(GDN_A_LOG, FLOAT_TYPES, "[HV]", heads);
    EXPECT(GDN_DT_BIAS, FLOAT_TYPES, "[HV]", heads);
    EXPECT(GDN_OUTPUT_GATE, ONLY(DCD_BF16), "[T, HV, 128]", tokens, heads, GDN_HEAD);
    EXPECT(GDN_NORM_WEIGHT, FLOAT_TYPES, "[128]", GDN_HEAD);
    TRY(check_forms(call, error));
    outputs[GDN_OUT] = dcd_dense(DCD_BF16, DIMS(tokens, heads, GDN_HEAD));
    return DCD_OK;
}

dcd_code bind_gdn_decode(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    gdn_decode_args *args = &checked->args.gdn_decode;
    args->requests =
        requests_of(call, GDN_MIXED_QKV, GDN_STATE, has(call, GDN_LOG) ? LOG_TOKENS : 1);
    args->mixed_qkv = operand_of(call, GDN_MIXED_QKV, 2);
    args->a = operand_of(call, GDN_A, 2);
    args->b = operand_of(call, GDN_B, 2);
    args->a_log = operand_of(call, GDN_A_LOG, 1);
    args->dt_bias = operand_of(call, GDN_DT_BIAS, 1);
    args->state = operand_of(call, GDN_STATE, 4);
    args->output_gate = operand_of(call, GDN_OUTPUT_GATE, 3);
    args->norm_weight = operand_of(call, GDN_NORM_WEIGHT, 1);
    args->out = operand_of(call, GDN_OUT, 3);
    args->log = operand_of(call, GDN_LOG, 4);
    args->scale = (float)call->options[GDN_SCALE];
    args->norm_eps = (float)call->options[GDN_NORM_EPS];

    gdn_decode_shape *shape = &args->shape;
    shape->state_dtype = args->state.dtype;
    shape->key_heads = (int32_t)key_heads(call);
    shape->value_heads = (int32_t)extent(call, GDN_STATE, 1);
    shape->batch = args->requests.batch;
    shape->width = args->requests.width;
    shape->activation = (gdn_activation)call->options[GDN_ACTIVATION];
    shape->tokens = args->requests.slot_for_each ? 0 : args->requests.tokens;
    shape->convolves = has(call, GDN_CONV_WEIGHT);
    const bool decodes =
        shape->tokens <= shape->batch && shape->batch >= call->options[GDN_LOG_BATCH];
    shape->logs = has(call, GDN_LOG) && (args->requests.drafts || decodes);
    if (shape->convolves) args->filter = filter_of(call, GDN_CONV_WEIGHT, gdn_channels(shape));

    const double slot = (double)shape->value_heads * GDN_HEAD * GDN_HEAD *
                        (double)dcd_dtype_size(shape->state_dtype);
    const double rest = bytes_of(call, GDN_MIXED_QKV) + 2 * bytes_of(call, GDN_OUT);
    checked->empty = shape->batch == 0 || args->requests.tokens == 0;
    /* A token's arithmetic counts as a store of the state, whether or not it makes one. */
    checked->bytes = checked->work = slot * (shape->batch + args->requests.tokens) + rest;
    if (shape->tokens) checked->bytes = slot * shape->batch * (shape->logs ? 1.125 : 2) + rest;
    return DCD_OK;
}

dcd_code infer_gdn_conv(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(CONV_X, ONLY(DCD_BF16), "[T, C]", ANY, ANY);
    TRY(check_requests(call, CONV_X, error));
    const int64_t channels = extent(call, CONV_X, 1);
    TRY(check_filter(call, CONV_WEIGHT, ANY, channels, error));
    outputs[CONV_OUT] = dcd_dense(DCD_BF16, DIMS(extent(call, CONV_X, 0), channels));
    return DCD_OK;
}

dcd_code bind_gdn_conv(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    gdn_conv_args *args = &checked->args.gdn_conv;
    const int64_t channels = extent(call, CONV_X, 1);
    const int64_t rows = extent(call, CONV_STATE, row_axis(call, CONV_STATE, channels));
    args->requests = requests_of(call, CONV_X, CONV_STATE, rows - (CONV_WIDTH - 2));
    args->x = operand_of(call, CONV_X, 2);
    args->out = operand_of(call, CONV_OUT, 2);
    args->filter = filter_of(call, CONV_WEIGHT, channels);
    args->shape.channels = (int32_t)channels;
    args->shape.batch = args->requests.batch;

    const double row = args->shape.channels * (double)dcd_dtype_size(DCD_BF16);
    checked->empty = args->shape.batch == 0 || bytes_of(call, CONV_X) == 0;
    /* A request reads 3 rows of its slot and writes 2, and one more for each token. */
    checked->bytes = checked->work = row * (5.0 * args->shape.batch + 3.0 * args->requests.tokens);
    return DCD_OK;
}
