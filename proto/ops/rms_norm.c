/* The shape check of rms_norm. */
#include "proto/ops/check.h"

static int64_t rows_of(const op_call *call) {
    return extent(call, NORM_X, -3) * extent(call, NORM_X, -2);
}

dcd_code infer_rms_norm(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    const dcd_layout *x = layout_of(call, NORM_X);
    if (x->ndim == 3)
        EXPECT(NORM_X, HALF_TYPES, "[T, H, D]", ANY, ANY, ANY);
    else
        EXPECT(NORM_X, HALF_TYPES, "[T, D] or [T, H, D]", ANY, ANY);
    if (rows_of(call) > INT32_MAX) REFUSE(NORM_X, "fewer than 2^31 rows");
    EXPECT(NORM_WEIGHT, FLOAT_TYPES, "[D]", extent(call, NORM_X, -1));
    TRY(expect_tensor(call, NORM_RESIDUAL, ONLY(x->dtype), "like x", x->ndim, x->shape, error));
    outputs[NORM_OUT] = dcd_dense(x->dtype, x->ndim, x->shape);
    return DCD_OK;
}

dcd_code bind_rms_norm(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    rms_norm_args *args = &checked->args.rms_norm;
    RMS_NORM_TENSORS(BIND_OPERAND)
    args->rows = (int32_t)rows_of(call);
    args->inner = (int32_t)extent(call, NORM_X, -2);
    args->eps = (float)call->options[NORM_EPS];
    args->offset = (float)call->options[NORM_OFFSET];
    args->shape.width = (int32_t)extent(call, NORM_X, -1);
    args->shape.aligned =
        holds_octets(call, 1U << NORM_X | 1U << NORM_WEIGHT | 1U << NORM_RESIDUAL | 1U << NORM_OUT);

    checked->bytes = checked->work = 2 * (bytes_of(call, NORM_X) + bytes_of(call, NORM_RESIDUAL));
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}
