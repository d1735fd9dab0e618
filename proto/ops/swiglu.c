/* The shape check of swiglu. */
#include "proto/ops/check.h"

dcd_code infer_swiglu(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(SWIGLU_GATE, HALF_TYPES, "[T, F]", ANY, ANY);
    const dcd_layout *gate = layout_of(call, SWIGLU_GATE);
    EXPECT(SWIGLU_UP, ONLY(gate->dtype), "[T, F]", gate->shape[0], gate->shape[1]);
    outputs[SWIGLU_OUT] = dcd_dense(gate->dtype, gate->ndim, gate->shape);
    return DCD_OK;
}

dcd_code bind_swiglu(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    swiglu_args *args = &checked->args.swiglu;
    SWIGLU_TENSORS(BIND_OPERAND)
    args->tokens = (int32_t)extent(call, SWIGLU_GATE, 0);
    args->shape.width = (int32_t)extent(call, SWIGLU_GATE, 1);
    args->shape.aligned =
        holds_octets(call, 1U << SWIGLU_GATE | 1U << SWIGLU_UP | 1U << SWIGLU_OUT);
    checked->bytes = checked->work = 3 * bytes_of(call, SWIGLU_OUT);
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}
