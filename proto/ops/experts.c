/* The shape check of experts. */
#include "proto/ops/weights.h"

#include <math.h>

/* Bytes are NVFP4 if a row has half as many as it has values. */
static weight_stack stack_of(const op_call *call, int index, int64_t rows, int64_t k) {
    dcd_dtype format = dtype_of(call, index);
    if (format == DCD_U8) format = extent(call, index, -1) * 2 == k ? DCD_E2M1 : DCD_E4M3;
    return (weight_stack){format, extent(call, EXPERTS_W_UP, -3), rows, k, false};
}

static weight_stack up_of(const op_call *call) {
    return stack_of(call, EXPERTS_W_UP, extent(call, EXPERTS_W_UP, -2), extent(call, EXPERTS_X, 1));
}

static weight_stack down_of(const op_call *call) {
    return stack_of(call, EXPERTS_W_DOWN, extent(call, EXPERTS_X, 1),
                    extent(call, EXPERTS_W_UP, -2) / 2);
}

static int64_t picks_of(const op_call *call) {
    return has(call, EXPERTS_IDS) ? extent(call, EXPERTS_IDS, 1) : extent(call, EXPERTS_W_UP, -3);
}

/* Its scales and its alpha are the two tensors after it. */
static dcd_code check_stack(const op_call *call, int index, weight_stack stack, const char *pattern,
                            dcd_error *error) {
    EXPECT_STACK(index, HALF_TYPES | PACKED(DCD_E4M3) | ONLY(DCD_E2M1), pattern, stack.count,
                 stack.rows, stack.format == DCD_E2M1 ? stack.k / 2 : stack.k);
    TRY(expect_scales(call, index + 1, &stack, error));
    return expect_alpha(call, index + 2, &stack, error);
}

dcd_code infer_experts(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(EXPERTS_X, ONLY(DCD_BF16), "[T, D]", ANY, ANY);
    const int64_t tokens = extent(call, EXPERTS_X, 0);
    const weight_stack up = up_of(call), down = down_of(call);
    if (tokens > MAX_TOKENS) REFUSE(EXPERTS_X, "at most %d tokens", MAX_TOKENS);
    if (up.k == 0 || up.k % GEMV_GROUP != 0)
        REFUSE(EXPERTS_X, "a D that is a positive multiple of 16");
    TRY(check_stack(call, EXPERTS_W_UP, up, "[E, 2F, D], or D/2 bytes of NVFP4", error));
    if (up.count < 1 || up.count > EXPERTS_MAX)
        REFUSE(EXPERTS_W_UP, "1 to %d experts", EXPERTS_MAX);
    if (up.rows == 0 || up.rows % 2 != 0 || down.k % GEMV_GROUP != 0)
        REFUSE(EXPERTS_W_UP, "[E, 2F, D] with an F that is a positive multiple of 16");
    TRY(check_stack(call, EXPERTS_W_DOWN, down, "[E, D, F], or F/2 bytes of NVFP4", error));

    EXPECT(EXPERTS_NORM_WEIGHT, FLOAT_TYPES, "[D]", up.k);
    EXPECT(EXPERTS_IDS, ONLY(DCD_I32), "[T, P]", tokens, ANY);
    if (picks_of(call) < 1 || picks_of(call) > EXPERTS_MAX_PICKS)
        REFUSE(has(call, EXPERTS_IDS) ? EXPERTS_IDS : EXPERTS_W_UP, "1 to %d experts for a token",
               EXPERTS_MAX_PICKS);
    EXPECT(EXPERTS_WEIGHTS, ONLY(DCD_F32), "[T, P]", tokens, picks_of(call));
    EXPECT(EXPERTS_RESIDUAL, ONLY(DCD_BF16), "[T, D]", tokens, up.k);
    outputs[EXPERTS_OUT] = dcd_dense(DCD_BF16, DIMS(tokens, up.k));
    return DCD_OK;
}

dcd_code bind_experts(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    const weight_stack up = up_of(call), down = down_of(call);
    experts_args *args = &checked->args.experts;
    EXPERTS_TENSORS(BIND_OPERAND)
    args->norm_eps = (float)call->options[EXPERTS_NORM_EPS];
    args->norm_offset = (float)call->options[EXPERTS_NORM_OFFSET];

    experts_shape *shape = &args->shape;
    shape->tokens = (int32_t)extent(call, EXPERTS_X, 0);
    shape->picks = (int32_t)picks_of(call);
    shape->experts = (int32_t)up.count;
    shape->hidden = (int32_t)up.k;
    shape->width = (int32_t)down.k;
    shape->up_dtype = up.format;
    shape->down_dtype = down.format;
    shape->up_scale_rows = scale_rows_of(call, EXPERTS_W_UP_SCALE, &up);
    shape->down_scale_rows = scale_rows_of(call, EXPERTS_W_DOWN_SCALE, &down);
    shape->routed = has(call, EXPERTS_IDS);
    shape->normed = has(call, EXPERTS_NORM_WEIGHT);
    shape->aligned = is_aligned(call, EXPERTS_W_UP) && is_aligned(call, EXPERTS_W_DOWN);

    const double pairs = (double)shape->tokens * shape->picks, read = fmin(pairs, shape->experts);
    const double expert = (bytes_of(call, EXPERTS_W_UP) + bytes_of(call, EXPERTS_W_UP_SCALE) +
                           bytes_of(call, EXPERTS_W_DOWN) + bytes_of(call, EXPERTS_W_DOWN_SCALE)) /
                          shape->experts;
    const double rest = 2 * bytes_of(call, EXPERTS_X) + bytes_of(call, EXPERTS_RESIDUAL);
    checked->empty = shape->tokens == 0;
    checked->bytes = expert * read + rest;
    checked->work = expert * (read + passes_over_weights(pairs - read)) + rest * shape->picks;
    return DCD_OK;
}
