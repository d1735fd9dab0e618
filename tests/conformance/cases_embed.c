/* embed and swiglu. */
#include "tests/conformance/trial.h"

enum { ROWS = 11 };

static const int WIDTHS[] = {1, 77, 576, 2056};

static op_call build_embed(trial *t, dcd_dtype dtype, int tokens, int width) {
    op_call call = new_call(OP_EMBED);
    call.tensors[EMBED_TABLE] = normal(t, dtype, SHAPE(ROWS, width), 1);
    call.tensors[EMBED_IDS] = blank(t, DCD_I32, SHAPE(tokens));
    for (int i = 0; i < tokens; i++)
        *index_at(call.tensors[EMBED_IDS], i) = (int32_t)ref_between(&t->random, -1, ROWS - 1);
    add_outputs(t, &call);
    return call;
}

static void check_embed(trial *t, dcd_dtype dtype, int tokens, int width) {
    const op_call call = build_embed(t, dtype, tokens, width);
    check(t, &call);
}

/* The last row starts past 2^32 bytes. */
static void far_row(trial *t) {
    op_call call = build_embed(t, DCD_BF16, 2, 64);
    const op_tensor near = call.tensors[EMBED_TABLE];
    dcd_layout layout = near.layout;
    layout.strides[0] = (int64_t)1 << 28;
    call.tensors[EMBED_TABLE] = sparse(t, layout);
    for (int i = 0; i < 2; i++) {
        *index_at(call.tensors[EMBED_IDS], i) = i * (ROWS - 1);
        copy_tensor(open_entry(t, call.tensors[EMBED_TABLE], (int64_t)i * (ROWS - 1)),
                    slice(near, 0, i, 1));
    }
    check(t, &call);
}

SUITE(embed) {
    static const dcd_dtype types[] = {DCD_BF16, DCD_F16, DCD_F32};
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++)
        for (packing gaps = DENSE; gaps <= SKEWED; gaps++) {
            if (!begin(t, SMALL, "embed/%d/%s", WIDTHS[i], PACKING_NAMES[gaps])) continue;
            t->packing = gaps;
            for (size_t j = 0; j < COUNT_OF(types); j++) check_embed(t, types[j], 5, WIDTHS[i]);
        }
    if (begin(t, LARGE, "embed/70000_tokens")) check_embed(t, DCD_BF16, 70000, 8);
    if (begin(t, LARGE, "embed/far_row")) far_row(t);
    if (begin(t, SMALL, "embed/batch_of_0")) check_embed(t, DCD_BF16, 0, 8);
    if (begin(t, SMALL, "embed/bad_index")) {
        const op_call call = build_embed(t, DCD_BF16, 4, 64);
        check_bad_value(t, &call, EMBED_IDS, 0, ROWS);
        check_bad_value(t, &call, EMBED_IDS, 3, INT32_MAX);
        check_arbitrary_indices(t, &call, 8);
    }
    if (begin(t, SMALL, "embed/racing_indices")) {
        const op_call call = build_embed(t, DCD_BF16, 4, 64);
        check_racing_indices(t, &call);
    }
}

/* The two inputs are the halves of one tensor. */
static void check_swiglu(trial *t, dcd_dtype dtype, int tokens, int width, double deviation) {
    op_call call = new_call(OP_SWIGLU);
    const op_tensor both = normal(t, dtype, SHAPE(tokens, (int64_t)2 * width), deviation);
    call.tensors[SWIGLU_GATE] = slice(both, 1, 0, width);
    call.tensors[SWIGLU_UP] = slice(both, 1, width, width);
    add_outputs(t, &call);
    check(t, &call);
    for (int input = SWIGLU_GATE; input <= SWIGLU_UP; input++) {
        note(t, "in place of input %d", input);
        call.tensors[SWIGLU_OUT] = call.tensors[input];
        check(t, &call);
    }
}

SUITE(swiglu) {
    for (size_t i = 0; i < COUNT_OF(WIDTHS); i++)
        for (packing gaps = DENSE; gaps <= SKEWED; gaps++) {
            if (!begin(t, SMALL, "swiglu/%d/%s", WIDTHS[i], PACKING_NAMES[gaps])) continue;
            t->packing = gaps;
            check_swiglu(t, i > 0 && gaps == i % 3 ? DCD_F16 : DCD_BF16, 3, WIDTHS[i], 2);
        }
    if (begin(t, SMALL, "swiglu/huge_gates")) check_swiglu(t, DCD_BF16, 2, 64, 1e4);
    if (begin(t, LARGE, "swiglu/70000_tokens")) check_swiglu(t, DCD_BF16, 70000, 8, 2);
    if (begin(t, SMALL, "swiglu/batch_of_0")) check_swiglu(t, DCD_BF16, 0, 8, 2);
}
