/* The shape check of nvfp4_gemv and gemv. */
#include "proto/ops/check.h"

#include <math.h>

/* A tile of the blocked scale layout covers 128 rows and 64 values of k. */
enum { TILE_ROWS = 128, TILE_K = 64, TILE_BYTES = 512 };

typedef struct gemv_dims {
    int64_t experts, m, k, n, l;
} gemv_dims;

static bool is_nvfp4(const op_call *call, int index) {
    return ONLY(dtype_of(call, index)) & PACKED(DCD_E2M1);
}

static bool is_blocked(const op_call *call) {
    return call->op == OP_NVFP4_GEMV && call->options[GEMV_SCALE_LAYOUT] != 0;
}

static gemv_dims dims_of(const op_call *call) {
    const int64_t experts = extent(call, GEMV_W, -3);
    return (gemv_dims){
        .experts = experts,
        .m = extent(call, GEMV_W, -2),
        .k = extent(call, GEMV_W, -1) * (call->op == OP_NVFP4_GEMV ? 2 : 1),
        .n = extent(call, GEMV_X, -2),
        .l = has(call, GEMV_EXPERT_IDS) ? extent(call, GEMV_EXPERT_IDS, 0) : experts,
    };
}

/* As EXPECT, but a first axis that may have one entry may also be left out. */
#define EXPECT_STACK(index, dtypes, pattern, ...)                                                  \
    TRY(expect_stack(call, index, dtypes, pattern, DIMS(__VA_ARGS__), error))

static dcd_code expect_stack(const op_call *call, int index, uint32_t dtypes, const char *pattern,
                             int ndim, const int64_t *dims, dcd_error *error) {
    const int skip = layout_of(call, index)->ndim == ndim - 1 && (dims[0] == 1 || dims[0] == ANY);
    return expect_tensor(call, index, dtypes, pattern, ndim - skip, dims + skip, error);
}

static dcd_code check_scales(const op_call *call, int index, int64_t count, int64_t rows, int64_t k,
                             dcd_error *error) {
    if (is_blocked(call)) {
        const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS * ((k + TILE_K - 1) / TILE_K);
        EXPECT_STACK(index, PACKED(DCD_E4M3), "[matrices, blocked bytes]", count,
                     tiles * TILE_BYTES);
    } else {
        EXPECT_STACK(index, PACKED(DCD_E4M3), "[matrices, rows, K/16]", count, rows,
                     k / GEMV_GROUP);
    }
    return DCD_OK;
}

static dcd_code check_weights(const op_call *call, dcd_error *error) {
    if (call->op == OP_GEMV)
        EXPECT_STACK(GEMV_W, HALF_TYPES, "[E, M, K]", ANY, ANY, ANY);
    else
        EXPECT_STACK(GEMV_W, PACKED(DCD_E2M1), "[E, M, K/2]", ANY, ANY, ANY);
    EXPECT(GEMV_EXPERT_IDS, ONLY(DCD_I32), "[L]", ANY);
    const gemv_dims d = dims_of(call);
    if (d.k == 0 || d.k % GEMV_GROUP != 0 || d.k > INT32_MAX)
        REFUSE(GEMV_W, "a K that is a positive multiple of 16 below 2^31, not %lld",
               (long long)d.k);
    if (d.experts == 0 && d.l > 0) REFUSE(GEMV_W, "at least one matrix");
    if (d.l > MAX_BATCH)
        REFUSE(has(call, GEMV_EXPERT_IDS) ? GEMV_EXPERT_IDS : GEMV_W, "an L of at most %d",
               MAX_BATCH);
    TRY(check_scales(call, GEMV_W_SCALE, d.experts, d.m, d.k, error));

    if (is_scalar(call, GEMV_ALPHA))
        TRY(expect_scalar(call, GEMV_ALPHA, error));
    else
        EXPECT_STACK(GEMV_ALPHA, ONLY(DCD_F32), "[], [E, 1] or [E, M]", d.experts,
                     extent(call, GEMV_ALPHA, -1) == 1 ? 1 : d.m);
    EXPECT_STACK(GEMV_BIAS, FLOAT_TYPES, "[E, M]", d.experts, d.m);
    return DCD_OK;
}

static dcd_code check_activations(const op_call *call, const gemv_dims *d, dcd_error *error) {
    const int64_t count = extent(call, GEMV_X, -3) == 1 ? 1 : d->l;
    const bool packed = call->op == OP_NVFP4_GEMV && is_nvfp4(call, GEMV_X);
    const uint32_t types = call->op == OP_GEMV ? ONLY(dtype_of(call, GEMV_W)) : HALF_TYPES;
    if (packed)
        EXPECT_STACK(GEMV_X, PACKED(DCD_E2M1), "[L or 1, N, K/2]", count, ANY, d->k / 2);
    else
        EXPECT_STACK(GEMV_X, types, "[L or 1, N, K]", count, ANY, d->k);
    if (d->n > GEMV_MAX_TOKENS) REFUSE(GEMV_X, "an N of at most %d tokens", GEMV_MAX_TOKENS);
    if (call->op == OP_GEMV) return DCD_OK;
    TRY(expect_presence(call, GEMV_X_SCALE, packed, packed ? "an NVFP4 x" : "a 16-bit x", error));
    return check_scales(call, GEMV_X_SCALE, count, d->n, d->k, error);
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
    const gemv_dims d = dims_of(call);
    TRY(check_activations(call, &d, error));
    const bool flat = d.l == 1 && has(call, GEMV_OUT) && layout_of(call, GEMV_OUT)->ndim == 2;
    outputs[GEMV_OUT] = flat ? dcd_dense(out_dtype(call), DIMS(d.n, d.m))
                             : dcd_dense(out_dtype(call), DIMS(d.l, d.n, d.m));
    return DCD_OK;
}

dcd_code bind_gemv(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    const gemv_dims d = dims_of(call);
    gemv_args *args = &checked->args.gemv;
    const int scale_rank = is_blocked(call) ? 2 : 3;
    args->w = operand_of(call, GEMV_W, 3);
    args->w_scale = operand_of(call, GEMV_W_SCALE, scale_rank);
    args->x = operand_of(call, GEMV_X, 3);
    args->x_scale = operand_of(call, GEMV_X_SCALE, scale_rank);
    args->alpha = operand_of(call, GEMV_ALPHA, 2);
    args->bias = operand_of(call, GEMV_BIAS, 2);
    args->expert_ids = operand_of(call, GEMV_EXPERT_IDS, 1);
    args->out = operand_of(call, GEMV_OUT, 3);

    gemv_shape *shape = &args->shape;
    shape->w_dtype = is_nvfp4(call, GEMV_W) ? DCD_E2M1 : args->w.dtype;
    shape->x_dtype = is_nvfp4(call, GEMV_X) ? DCD_E2M1 : args->x.dtype;
    shape->out_dtype = args->out.dtype;
    shape->m = (int32_t)d.m;
    shape->k = (int32_t)d.k;
    shape->n = (int32_t)d.n;
    shape->l = (int32_t)d.l;
    shape->experts = (int32_t)d.experts;
    shape->blocked = is_blocked(call);
    shape->routed = has(call, GEMV_EXPERT_IDS);
    shape->x_aligned = is_aligned(call, GEMV_X);

    checked->empty = d.l == 0 || d.n == 0 || d.m == 0;
    if (checked->empty) return DCD_OK;
    const double weights = bytes_of(call, GEMV_W) + bytes_of(call, GEMV_W_SCALE);
    checked->bytes = checked->work = weights / (double)d.experts * (double)d.l +
                                     bytes_of(call, GEMV_X) + bytes_of(call, GEMV_OUT);
    return DCD_OK;
}
