/* The shape check of embed. */
#include "proto/ops/check.h"

dcd_code infer_embed(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(EMBED_TABLE, FLOAT_TYPES, "[V, D]", ANY, ANY);
    EXPECT(EMBED_IDS, ONLY(DCD_I32), "[T]", ANY);
    outputs[EMBED_OUT] =
        dcd_dense(DCD_BF16, DIMS(extent(call, EMBED_IDS, 0), extent(call, EMBED_TABLE, 1)));
    return DCD_OK;
}

dcd_code bind_embed(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    embed_args *args = &checked->args.embed;
    EMBED_TENSORS(BIND_OPERAND)
    args->tokens = (int32_t)extent(call, EMBED_IDS, 0);
    args->rows = (int32_t)extent(call, EMBED_TABLE, 0);
    args->shape.width = (int32_t)extent(call, EMBED_TABLE, 1);
    args->shape.aligned = holds_octets(call, 1U << EMBED_TABLE | 1U << EMBED_OUT);
    checked->bytes = checked->work = 2 * bytes_of(call, EMBED_OUT);
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}
