/* quantize_fp8 and copy, whose results are exact. */
#include "tests/conformance/trial.h"

#include <math.h>
#include <stdlib.h>

static op_call build_quantize(trial *t, dcd_dtype dtype, dims shape) {
    op_call call = new_call(OP_QUANTIZE_FP8);
    call.tensors[QUANTIZE_X] = normal(t, dtype, shape, 3);
    add_outputs(t, &call);
    return call;
}

/* The largest value falls from call to call, so one that an earlier call left behind would show. */
static void quantize_shape(trial *t, dcd_dtype dtype, dims shape) {
    const op_call call = build_quantize(t, dtype, shape);
    const op_tensor x = call.tensors[QUANTIZE_X];
    set_value(x, element_count(x) - 1, -77);
    check(t, &call);
    note(t, "a smaller largest value");
    set_value(x, element_count(x) - 1, 0.5);
    check(t, &call);
}

/* Every code up to `largest`, which sets the scale. */
static void quantize_codes(trial *t, dcd_dtype dtype, double largest) {
    const op_call call = build_quantize(t, dtype, SHAPE(1 << 16));
    const op_tensor x = call.tensors[QUANTIZE_X];
    for (int code = 0; code < 1 << 16; code++) {
        ((uint16_t *)x.data)[code] = (uint16_t)code;
        if (!(fabs(value_at(x, code)) <= largest)) set_value(x, code, 0);
    }
    note(t, "up to %g", largest);
    check(t, &call);
}

/* C's fmax gives NaN for a signalling one, and the next fmax then forgets what came before. */
static void quantize_signalling_nan(trial *t, dcd_dtype dtype) {
    const op_call call = build_quantize(t, dtype, SHAPE(64));
    set_value(call.tensors[QUANTIZE_X], 8, -77);
    for (int position = 9; position <= 16; position++) {
        set_signalling_nan(call.tensors[QUANTIZE_X], position);
        note(t, "up to element %d", position);
        check(t, &call);
    }
}

static void quantize_cases(trial *t, dcd_dtype dtype) {
    const dims shapes[] = {{0},
                           SHAPE(1),
                           SHAPE(1001),
                           SHAPE(3, 16, 576),
                           SHAPE(50, 1),
                           SHAPE(2, 3, 2, 3, 2, 5),
                           SHAPE(24, 128, 576)};
    const char *name = dcd_dtype_name(dtype);
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        for (packing p = DENSE; p <= SKEWED; p++) {
            const op_tensor dense = {NULL, dcd_dense(dtype, shapes[i].ndim, shapes[i].extents)};
            if (!begin(t, element_count(dense) < 100000 ? SMALL : LARGE,
                       "quantize_fp8/%s/rank%d/%d/%s", name, shapes[i].ndim,
                       (int)element_count(dense), PACKING_NAMES[p]))
                continue;
            t->packing = p;
            quantize_shape(t, dtype, shapes[i]);
        }
    if (begin(t, SMALL, "quantize_fp8/%s/every_code", name)) {
        static const double largest[] = {3.4e38, 448, 5, 1e-15, 0};
        for (size_t i = 0; i < COUNT_OF(largest); i++) quantize_codes(t, dtype, largest[i]);
    }
    if (begin(t, SMALL, "quantize_fp8/%s/signalling_nan_keeps_amax", name))
        quantize_signalling_nan(t, dtype);
    if (begin(t, SMALL, "quantize_fp8/%s/broadcast_into_bytes", name)) {
        op_call call = build_quantize(t, dtype, SHAPE(5, 3, 40));
        call.tensors[QUANTIZE_X].layout.strides[1] = 0;
        call.tensors[QUANTIZE_OUT].layout.dtype = DCD_U8;
        check(t, &call);
    }
}

/* Random bytes, the gaps too, so that copying too much shows. */
static op_tensor noise(trial *t, dcd_dtype dtype, dims shape) {
    const op_tensor x = blank(t, dtype, shape);
    const int64_t bytes = dcd_layout_span(&x.layout);
    ref_fill_bytes(&t->random, &(op_tensor){x.data, dcd_dense(DCD_U8, 1, &bytes)}, 0, 254);
    return x;
}

static op_tensor distinct_rows(trial *t, int pairs, int rows) {
    int32_t *order = shuffled(t, 0, rows);
    const op_tensor chosen = indices(t, SHAPE(pairs), order);
    free(order);
    return chosen;
}

/* Either side has two rows more than there are pairs if it is indexed. */
static op_call build_copy(trial *t, dcd_dtype dtype, dims shape, bool src_rows, bool dst_rows) {
    op_call call = new_call(OP_COPY);
    const int pairs = (int)shape.extents[0];
    shape.extents[0] = pairs + 2 * src_rows;
    call.tensors[COPY_SRC] = noise(t, dtype, shape);
    shape.extents[0] = pairs + 2 * dst_rows;
    call.tensors[COPY_DST] = blank(t, dtype, shape);
    if (src_rows) call.tensors[COPY_SRC_ROWS] = distinct_rows(t, pairs, pairs + 2);
    if (dst_rows) call.tensors[COPY_DST_ROWS] = distinct_rows(t, pairs, pairs + 2);
    return call;
}

static void copy_shapes(trial *t) {
    const struct {
        const char *name;
        dcd_dtype dtype;
        case_size size;
        dims shape;
    } kinds[] = {
        {"scalars", DCD_I64, SMALL, SHAPE(9)},
        {"odd_bytes", DCD_U8, SMALL, SHAPE(5, 1001)},
        {"conv_slots", DCD_BF16, SMALL, SHAPE(4, 5, 200)},
        {"six_axes", DCD_F32, SMALL, SHAPE(4, 2, 1, 3, 2, 3)},
        {"cache_pages", DCD_E4M3, LARGE, SHAPE(40, 16, 576)},
        {"state_slots", DCD_F32, LARGE, SHAPE(3, 8, 128, 128)},
        {"many_pairs", DCD_F16, LARGE, SHAPE(70000, 3)},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        for (packing p = DENSE; p <= SKEWED; p++) {
            if (!begin(t, kinds[i].size, "copy/%s/%s", kinds[i].name, PACKING_NAMES[p])) continue;
            t->packing = p;
            for (int sides = kinds[i].size == SMALL ? 0 : 3; sides < 4; sides++) {
                const op_call call =
                    build_copy(t, kinds[i].dtype, kinds[i].shape, sides & 1, sides & 2);
                if (sides & 1) set_value(call.tensors[COPY_SRC_ROWS], 1, -1);
                if (sides & 2) set_value(call.tensors[COPY_DST_ROWS], 2, -1);
                note(t, "src_rows %d, dst_rows %d", sides & 1, sides >> 1);
                check(t, &call);
            }
        }
}

/* Forks one slot twice, copies one onto itself and resets another. */
static op_call copy_within(trial *t, op_tensor pool, const int32_t slots[5]) {
    op_call call = new_call(OP_COPY);
    call.tensors[COPY_SRC] = call.tensors[COPY_DST] = pool;
    call.tensors[COPY_SRC_ROWS] =
        indices(t, SHAPE(4), (int32_t[]){slots[0], slots[0], slots[3], -1});
    call.tensors[COPY_DST_ROWS] = indices(t, SHAPE(4), slots + 1);
    return call;
}

static void copy_far(trial *t) {
    enum { ROW = 4096, ROWS = (1 << 20) + 8 };
    static const int32_t slots[] = {ROWS - 1, 3, ROWS - 5, ROWS / 2, ROWS / 2 + 4};
    const op_tensor pool = sparse(t, dcd_dense(DCD_U8, 2, (int64_t[]){ROWS, ROW}));
    for (size_t i = 0; i < COUNT_OF(slots); i++) {
        const op_tensor row = open_entry(t, pool, slots[i]);
        ref_fill_bytes(&t->random, &row, 0, 255);
    }
    const op_call call = copy_within(t, pool, slots);
    check(t, &call);
}

static void copy_cases(trial *t) {
    copy_shapes(t);
    if (begin(t, SMALL, "copy/within_one_tensor")) {
        const op_call call =
            copy_within(t, noise(t, DCD_F32, SHAPE(7, 300)), (int32_t[]){5, 0, 6, 2, 3});
        check(t, &call);
        check_arbitrary_indices(t, &call, 24);
    }
    if (begin(t, SMALL, "copy/one_source_row_into_another_layout")) {
        op_call call = build_copy(t, DCD_BF16, SHAPE(6, 3, 16), false, false);
        t->packing = PADDED;
        call.tensors[COPY_DST] = blank(t, DCD_BF16, SHAPE(6, 3, 16));
        call.tensors[COPY_SRC].layout.strides[0] = 0;
        check(t, &call);
    }
    if (begin(t, LARGE, "copy/rows_beyond_2_31_and_2_32_bytes")) copy_far(t);
    if (begin(t, SMALL, "copy/bad_index")) {
        const op_call call = build_copy(t, DCD_F32, SHAPE(5, 100), true, true);
        check_bad_value(t, &call, COPY_SRC_ROWS, 0, 7);
        check_bad_value(t, &call, COPY_DST_ROWS, 4, 7);
        check_bad_value(t, &call, COPY_DST_ROWS, 2, INT32_MAX);
        note(t, "a skipped pair is not checked");
        set_value(call.tensors[COPY_SRC_ROWS], 1, INT32_MAX);
        set_value(call.tensors[COPY_DST_ROWS], 1, -1);
        check(t, &call);
    }
    if (begin(t, SMALL, "copy/racing_indices")) {
        const op_call call = build_copy(t, DCD_F32, SHAPE(12, 3000), true, true);
        check_racing_indices(t, &call);
    }
    if (begin(t, SMALL, "copy/arbitrary_indices")) {
        const op_call call = build_copy(t, DCD_U8, SHAPE(12, 77), true, true);
        check_arbitrary_indices(t, &call, 24);
    }
}

SUITE(small_op) {
    quantize_cases(t, DCD_BF16);
    quantize_cases(t, DCD_F16);
    copy_cases(t);
}
