/* rms_norm. */
#include "tests/conformance/trial.h"

static op_call build_norm(trial *t, dcd_dtype dtype, dcd_dtype weight, dims shape) {
    op_call call = new_call(OP_RMS_NORM);
    call.tensors[NORM_X] = normal(t, dtype, shape, 3);
    call.tensors[NORM_WEIGHT] = uniform(t, weight, SHAPE(shape.extents[shape.ndim - 1]), 0.5, 2);
    add_outputs(t, &call);
    return call;
}

static void every_form(trial *t, dcd_dtype dtype, dcd_dtype weight, dims shape) {
    op_call call = build_norm(t, dtype, weight, shape);
    check(t, &call);
    note(t, "with a residual and an offset");
    call.tensors[NORM_RESIDUAL] = normal(t, dtype, shape, 5);
    call.options[NORM_OFFSET] = 1;
    check(t, &call);
    note(t, "in place, with a large eps");
    call.tensors[NORM_OUT] = call.tensors[NORM_X];
    call.options[NORM_EPS] = 7;
    check(t, &call);
}

/* Each row has a fate of its own. */
static void odd_rows(trial *t) {
    const op_call call = build_norm(t, DCD_BF16, DCD_BF16, SHAPE(4, 72));
    const op_tensor x = call.tensors[NORM_X];
    for (int i = 0; i < 72; i++) {
        set_value(x, i, 0);
        set_value(x, 72 + i, value_at(x, 72 + i) * 1e15);
    }
    poison(slice(slice(x, 0, 2, 1), 1, 9, 1));
    check(t, &call);
}

SUITE(rms_norm) {
    static const dcd_dtype weights[] = {DCD_BF16, DCD_F32, DCD_F16};
    static const int widths[] = {1, 64, 77, 576, 2048, 7168, 8200, 20003};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        for (packing gaps = DENSE; gaps <= SKEWED; gaps++) {
            const dcd_dtype dtype = (i + gaps) % 2 ? DCD_F16 : DCD_BF16;
            if (!begin(t, widths[i] < 1000 || gaps == i % 3 ? SMALL : LARGE, "rms_norm/%d/%s",
                       widths[i], PACKING_NAMES[gaps]))
                continue;
            t->packing = gaps;
            every_form(t, dtype, weights[(i + gaps) % 3], SHAPE(2, widths[i]));
        }
    if (begin(t, SMALL, "rms_norm/heads")) {
        t->packing = PADDED;
        every_form(t, DCD_BF16, DCD_BF16, SHAPE(3, 5, 128));
    }
    if (begin(t, LARGE, "rms_norm/prompt")) every_form(t, DCD_BF16, DCD_BF16, SHAPE(512, 2048));
    if (begin(t, SMALL, "rms_norm/zeros_huge_and_nan")) odd_rows(t);
    if (begin(t, SMALL, "rms_norm/batch_of_0")) every_form(t, DCD_BF16, DCD_BF16, SHAPE(0, 64));
}
