/* The shape check of gemv, fp8_gemv and nvfp4_gemv. */
#include "proto/ops/weights.h"

#include <math.h>

static bool is_nvfp4(const op_call *call, int index) {
    return call->op == OP_NVFP4_GEMV && (ONLY(dtype_of(call, index)) & PACKED(DCD_E2M1));
}

static weight_stack weights_of(const op_call *call) {
    const bool nvfp4 = call->op == OP_NVFP4_GEMV;
    const dcd_dtype narrow = nvfp4 ? DCD_E2M1 : DCD_E4M3;
    return (weight_stack){
        .format = call->op == OP_GEMV ? dtype_of(call, GEMV_W) : narrow,
        .count = extent(call, GEMV_W, -3),
        .rows = extent(call, GEMV_W, -2),
        .k = extent(call, GEMV_W, -1) * (nvfp4 ? 2 : 1),
        .blocked = nvfp4 && call->options[GEMV_SCALE_LAYOUT] != 0,
    };
}

static int64_t products_of(const op_call *call) {
    return has(call, GEMV_EXPERT_IDS) ? extent(call, GEMV_EXPERT_IDS, 0) : extent(call, GEMV_W, -3);
}

static bool has_swiglu(const op_call *call) {
    return call->options[GEMV_ACTIVATION] == GEMV_SWIGLU;
}

static dcd_code check_weights(const op_call *call, dcd_error *error) {
    if (call->op == OP_NVFP4_GEMV)
        EXPECT_STACK(GEMV_W, PACKED(DCD_E2M1), "[E, M, K/2]", ANY, ANY, ANY);
    else
        EXPECT_STACK(GEMV_W, call->op == OP_GEMV ? HALF_TYPES : PACKED(DCD_E4M3), "[E, M, K]", ANY,
                     ANY, ANY);
    EXPECT(GEMV_EXPERT_IDS, ONLY(DCD_I32), "[L]", ANY);
    const weight_stack w = weights_of(call);
    if (w.k == 0 || w.k % GEMV_GROUP != 0 || w.k > INT32_MAX)
        REFUSE(GEMV_W, "a K that is a positive multiple of 16 below 2^31, not %lld",
               (long long)w.k);
    if (w.count == 0 && products_of(call) > 0) REFUSE(GEMV_W, "at least one matrix");
    if (products_of(call) > MAX_BATCH)
        REFUSE(has(call, GEMV_EXPERT_IDS) ? GEMV_EXPERT_IDS : GEMV_W, "an L of at most %d",
               MAX_BATCH);
    if (has_swiglu(call) && w.rows % 2 != 0) REFUSE(GEMV_W, "an even M for swiglu");
    TRY(expect_scales(call, GEMV_W_SCALE, &w, error));
    TRY(expect_alpha(call, GEMV_ALPHA, &w, error));
    EXPECT_STACK(GEMV_BIAS, FLOAT_TYPES, "[E, M]", w.count, w.rows);
    EXPECT(GEMV_NORM_WEIGHT, FLOAT_TYPES, "[K]", w.k);
    return DCD_OK;
}

static dcd_code check_activations(const op_call *call, dcd_error *error) {
    const weight_stack w = weights_of(call);
    const weight_stack x = {DCD_E2M1, extent(call, GEMV_X, -3) == 1 ? 1 : products_of(call),
                            extent(call, GEMV_X, -2), w.k, w.blocked};
    if (!is_nvfp4(call, GEMV_X)) {
        EXPECT_STACK(GEMV_X, w.format == DCD_BF16 ? ONLY(DCD_BF16) : HALF_TYPES, "[L or 1, N, K]",
                     x.count, ANY, x.k);
        if (x.rows > MAX_TOKENS) REFUSE(GEMV_X, "an N of at most %d tokens", MAX_TOKENS);
        return expect_presence(call, GEMV_X_SCALE, false, "a 16-bit x", error);
    }
    EXPECT_STACK(GEMV_X, PACKED(DCD_E2M1), "[L or 1, N, K/2]", x.count, ANY, x.k / 2);
    if (x.rows > GEMV_MAX_TOKENS)
        REFUSE(GEMV_X, "an N of at most %d tokens in NVFP4", GEMV_MAX_TOKENS);
    TRY(expect_presence(call, GEMV_NORM_WEIGHT, false, "an NVFP4 x", error));
    TRY(expect_presence(call, GEMV_X_SCALE, true, "an NVFP4 x", error));
    return expect_scales(call, GEMV_X_SCALE, &x, error);
}

/* The option decides; without it the caller's `out`; without that, x. */
static dcd_dtype out_dtype(const op_call *call) {
    static const dcd_dtype choices[] = {DCD_F16, DCD_BF16, DCD_F32};
    if (!isnan(call->options[GEMV_OUT_DTYPE])) return choices[(int)call->options[GEMV_OUT_DTYPE]];
    if (ONLY(dtype_of(call, GEMV_OUT)) & FLOAT_TYPES) return dtype_of(call, GEMV_OUT);
    return is_nvfp4(call, GEMV_X) ? DCD_F16 : dtype_of(call, GEMV_X);
}

dcd_code infer_gemv(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    TRY(check_weights(call, error));
    TRY(check_activations(call, error));
    const int64_t l = products_of(call), n = extent(call, GEMV_X, -2);
    const int64_t width = extent(call, GEMV_W, -2) / (has_swiglu(call) ? 2 : 1);
    EXPECT_STACK(GEMV_RESIDUAL, FLOAT_TYPES, "of out's shape", l, n, width);
    const bool flat = l == 1 && has(call, GEMV_OUT) && layout_of(call, GEMV_OUT)->ndim == 2;
    outputs[GEMV_OUT] = flat ? dcd_dense(out_dtype(call), DIMS(n, width))
                             : dcd_dense(out_dtype(call), DIMS(l, n, width));
    return DCD_OK;
}

dcd_code bind_gemv(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    const weight_stack w = weights_of(call);
    gemv_args *args = &checked->args.gemv;
    NVFP4_GEMV_TENSORS(BIND_OPERAND)
    if (is_nvfp4(call, GEMV_X)) args->x.dtype = DCD_E2M1; /* which may come typed as u8 */
    if (w.blocked) {
        args->w_scale = operand_of(call, GEMV_W_SCALE, 2);
        args->x_scale = operand_of(call, GEMV_X_SCALE, 2);
    }
    args->norm_eps = (float)call->options[GEMV_NORM_EPS];
    args->norm_offset = (float)call->options[GEMV_NORM_OFFSET];

    gemv_shape *shape = &args->shape;
    shape->w_dtype = w.format;
    shape->x_dtype = args->x.dtype;
    shape->out_dtype = args->out.dtype;
    shape->m = (int32_t)w.rows;
    shape->k = (int32_t)w.k;
    shape->n = (int32_t)extent(call, GEMV_X, -2);
    shape->l = (int32_t)products_of(call);
    shape->experts = (int32_t)w.count;
    shape->scale_rows = scale_rows_of(call, GEMV_W_SCALE, &w);
    shape->blocked = w.blocked;
    shape->routed = has(call, GEMV_EXPERT_IDS);
    shape->x_aligned = is_aligned(call, GEMV_X);
    shape->normed = has(call, GEMV_NORM_WEIGHT);
    shape->swiglu = has_swiglu(call);
    shape->residual = has(call, GEMV_RESIDUAL);

    checked->empty = shape->l == 0 || shape->n == 0 || shape->m == 0;
    if (checked->empty) return DCD_OK;
    const double weights =
        (bytes_of(call, GEMV_W) + bytes_of(call, GEMV_W_SCALE)) / shape->experts * shape->l;
    const double rest =
        bytes_of(call, GEMV_X) + bytes_of(call, GEMV_OUT) + bytes_of(call, GEMV_RESIDUAL);
    checked->bytes = weights + rest;
    checked->work = weights * passes_over_weights(shape->n) + rest;
    return DCD_OK;
}
