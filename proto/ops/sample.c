/* The shape check of sample. */
#include "proto/ops/check.h"

/* That of the first table. With none, any slot will do. */
static int64_t slot_count(const op_call *call) {
    for (int table = SAMPLE_SETTINGS; table <= SAMPLE_LAST_TOKENS; table++)
        if (has(call, table)) return extent(call, table, 0);
    return INT32_MAX;
}

dcd_code infer_sample(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(SAMPLE_LOGITS, ONLY(DCD_F32), "[B, V]", ANY, ANY);
    const int64_t batch = extent(call, SAMPLE_LOGITS, 0);
    const int64_t vocabulary = extent(call, SAMPLE_LOGITS, 1);
    if (batch > MAX_BATCH || vocabulary < 1 || vocabulary > SAMPLE_MAX_VOCABULARY)
        REFUSE(SAMPLE_LOGITS, "[B, V] with B at most %d and V from 1 to %d", MAX_BATCH,
               SAMPLE_MAX_VOCABULARY);
    EXPECT(SAMPLE_SLOTS, ONLY(DCD_I32), "[B]", batch);
    EXPECT(SAMPLE_POSITIONS, ONLY(DCD_I32), "[B]", batch);
    EXPECT(SAMPLE_GIVEN, ONLY(DCD_I32), "[B]", batch);
    const int64_t slots = slot_count(call) <= INT32_MAX ? slot_count(call) : ANY;
    EXPECT(SAMPLE_SETTINGS, ONLY(DCD_F32), "[slots, 8]", slots, SAMPLE_SETTING_COUNT);
    EXPECT(SAMPLE_SEEDS, ONLY(DCD_I32), "[slots, 2]", slots, 2);
    EXPECT(SAMPLE_COUNTS, ONLY(DCD_I32), "[slots, V]", slots, vocabulary);
    EXPECT(SAMPLE_BIAS, ONLY(DCD_F32), "[slots, V]", slots, vocabulary);
    EXPECT(SAMPLE_MASK, ONLY(DCD_I32), "[slots, ceil(V / 32)]", slots, (vocabulary + 31) / 32);
    EXPECT(SAMPLE_LAST_TOKENS, ONLY(DCD_I32), "[slots]", slots);
    for (int table = SAMPLE_SEEDS; table <= SAMPLE_MASK; table++)
        if (has(call, table) && !has(call, SAMPLE_SETTINGS))
            REFUSE(table, "`settings` too, which say what slots use it");

    outputs[SAMPLE_TOKENS] = dcd_dense(DCD_I32, DIMS(batch));
    outputs[SAMPLE_LOGPROBS] = dcd_dense(DCD_F32, DIMS(batch));
    outputs[SAMPLE_TOP_TOKENS] = dcd_dense(DCD_I32, DIMS(batch, SAMPLE_TOP_COUNT));
    outputs[SAMPLE_TOP_LOGPROBS] = dcd_dense(DCD_F32, DIMS(batch, SAMPLE_TOP_COUNT));
    return DCD_OK;
}

dcd_code bind_sample(const op_call *call, op_checked *checked, dcd_error *error) {
    enum { MOST_PASSES = 64 }; /* over a row, in effect, when filters keep most of it */
    (void)error;
    sample_args *args = &checked->args.sample;
    SAMPLE_TENSORS(BIND_OPERAND)
    args->shape.batch = (int32_t)extent(call, SAMPLE_LOGITS, 0);
    args->shape.vocabulary = (int32_t)extent(call, SAMPLE_LOGITS, 1);
    args->slot_count = (int32_t)slot_count(call);
    args->known_flags = SAMPLE_WANTS_LOGPROB | SAMPLE_WANTS_TOP |
                        (has(call, SAMPLE_BIAS) ? SAMPLE_USES_BIAS : 0) |
                        (has(call, SAMPLE_MASK) ? SAMPLE_USES_MASK : 0);
    args->strict = call->options[SAMPLE_STRICT] != 0;
    checked->empty = args->shape.batch == 0;
    checked->bytes = bytes_of(call, SAMPLE_LOGITS);
    checked->work = checked->bytes * (has(call, SAMPLE_SETTINGS) ? MOST_PASSES : 1);
    return DCD_OK;
}

dcd_code sample_fault_error(int tensor, int32_t row, int32_t value, dcd_error *error) {
    static const char *const settings[][2] = {
#define X(constant, name, range) {name, range},
        SAMPLE_SETTING_MAP(X)
#undef X
    };
    if (tensor == SAMPLE_SETTINGS && (uint32_t)value < COUNT_OF(settings))
        return fail(error, DCD_BAD_INDEX, "settings: the %s of row %d's slot needs %s",
                    settings[value][0], row, settings[value][1]);
    if (tensor != SAMPLE_TOKENS) return DCD_OK;
    return fail(error, DCD_BAD_INDEX, "row %d has no token: %s", row,
                value == SAMPLE_NOT_FINITE ? "one of its logits, with its bias, is NaN or +inf"
                                           : "its mask and its logits of -inf allow none");
}
