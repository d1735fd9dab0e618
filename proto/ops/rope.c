/* The shape check of rope, and of the rotation in other ops. */
#include "proto/ops/attention_check.h"

dcd_code check_rotation(const op_call *call, int positions, int64_t tokens, int64_t columns,
                        dcd_error *error) {
    const int frequencies = positions + 1;
    if (has(call, frequencies)) TRY(expect_presence(call, positions, true, "frequencies", error));
    if (!has(call, positions)) return DCD_OK;
    TRY(expect_presence(call, frequencies, true, "positions", error));
    EXPECT(positions, ONLY(DCD_I32), "[T]", tokens);
    EXPECT(frequencies, ONLY(DCD_F32), "[pairs]", ANY);
    const int64_t pairs = extent(call, frequencies, 0);
    const int most = columns / 2 < ROPE_MAX_PAIRS ? (int)columns / 2 : ROPE_MAX_PAIRS;
    if (pairs < 1 || pairs > most)
        REFUSE(frequencies, "one for each pair that turns, here 1 to %d", most);
    return DCD_OK;
}

rotation_args rotation_of(const op_call *call, int positions, int interleaved) {
    if (!has(call, positions)) return (rotation_args){0};
    return (rotation_args){call->tensors[positions].data, call->tensors[positions + 1].data,
                           (int32_t)extent(call, positions + 1, 0),
                           (float)call->options[interleaved + 1], call->options[interleaved] != 0};
}

dcd_code infer_rope(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    (void)outputs;
    EXPECT(ROPE_X, HALF_TYPES, "[T, H, D]", ANY, ANY, ANY);
    if (extent(call, ROPE_X, 1) > ROPE_MAX_HEADS)
        REFUSE(ROPE_X, "at most %d heads", ROPE_MAX_HEADS);
    return check_rotation(call, ROPE_POSITIONS, extent(call, ROPE_X, 0), extent(call, ROPE_X, 2),
                          error);
}

dcd_code bind_rope(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    rope_args *args = &checked->args.rope;
    args->shape.dtype = dtype_of(call, ROPE_X);
    args->x = operand_of(call, ROPE_X, 3);
    args->rotation = rotation_of(call, ROPE_POSITIONS, ROPE_INTERLEAVED);
    args->tokens = (int32_t)extent(call, ROPE_X, 0);
    args->heads = (int32_t)extent(call, ROPE_X, 1);
    checked->empty = args->tokens == 0 || args->heads == 0;
    checked->bytes = checked->work = 8.0 * args->tokens * args->heads * args->rotation.pairs;
    return DCD_OK;
}
