/* mla_append, whose results are exact. */
#include "tests/conformance/mla_problem.h"

#include <math.h>
#include <stdlib.h>

enum { PAGE = 7 };

static op_call append_to(cache_tensors cache, op_tensor rows, op_tensor slots) {
    op_call call = new_call(OP_MLA_APPEND);
    call.tensors[APPEND_ROWS] = rows;
    call.tensors[APPEND_SLOTS] = slots;
    call.tensors[APPEND_KV] = cache.kv;
    call.tensors[APPEND_KV_SCALE] = cache.scale;
    return call;
}

/* Distinct slots, in a cache with two pages to spare. */
static op_call build_append(trial *t, kv_format format, dcd_dtype dtype, int tokens) {
    const int pages = tokens / PAGE + 3;
    int32_t *slots = shuffled(t, 0, pages * PAGE);
    const cache_tensors cache = new_cache(t, format, pages, PAGE, false);
    const op_tensor rows = normal(t, dtype, SHAPE(tokens, MLA_KEY), 1.5);
    const op_call call = append_to(cache, rows, indices(t, SHAPE(tokens), slots));
    free(slots);
    return call;
}

static void random_rows(trial *t, kv_format format, dcd_dtype dtype, int tokens) {
    const op_call call = build_append(t, format, dtype, tokens);
    for (int i = 1; i < tokens && i < 10; i++) {
        const op_tensor row = slice(call.tensors[APPEND_ROWS], 0, i, 1);
        ref_fill_normal(&t->random, &row, i == 1 ? 0 : pow(10, i - 6));
    }
    if (tokens > 12) set_value(call.tensors[APPEND_SLOTS], 11, -1);
    if (tokens > 12) set_value(call.tensors[APPEND_SLOTS], 12, INT32_MIN);
    check(t, &call);
}

/* Every finite input, which meets every tie and every overflow. In order, neighbours set a block's
 * scale; shuffled, one large value pushes the others down into subnormals and zero. */
static void every_code(trial *t, kv_format format, dcd_dtype dtype) {
    enum { CODES = 1 << 16, TOKENS = CODES / MLA_VALUE };
    const op_call call = build_append(t, format, dtype, TOKENS);
    const op_tensor rows = call.tensors[APPEND_ROWS];
    int32_t *mixed = shuffled(t, 0, CODES);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < TOKENS * MLA_KEY; i++) {
            ((uint16_t *)rows.data)[i] = (uint16_t)(round ? mixed[i % CODES] : i);
            if (!isfinite(value_at(rows, i))) set_value(rows, i, 1);
        }
        if (format == KV_FP8) set_value(call.tensors[APPEND_KV_SCALE], 0, round ? 0.37 : 1);
        note(t, round ? "shuffled" : "in order");
        check(t, &call);
    }
    free(mixed);
}

static void nan_rows(trial *t, kv_format format) {
    const op_call call = build_append(t, format, DCD_BF16, 2);
    set_value(call.tensors[APPEND_ROWS], 130, NAN);
    set_value(call.tensors[APPEND_ROWS], 2 * MLA_KEY - 1, NAN);
    if (format == KV_FP8) set_value(call.tensors[APPEND_ROWS], 3, -INFINITY);
    check(t, &call);
}

/* Row i has one, i + 1 places after its largest value. */
static void signalling_nan(trial *t, kv_format format, dcd_dtype dtype) {
    enum { TOKENS = 8 };
    const op_call call = build_append(t, format, dtype, TOKENS);
    for (int64_t i = 0; i < TOKENS; i++) {
        set_value(call.tensors[APPEND_ROWS], i * MLA_KEY, -77);
        set_signalling_nan(call.tensors[APPEND_ROWS], i * MLA_KEY + i + 1);
    }
    check(t, &call);
}

static void bad_slots(trial *t, kv_format format) {
    const op_call call = build_append(t, format, DCD_BF16, 9);
    const int32_t rows = (int32_t)call.tensors[APPEND_KV].layout.shape[0] * PAGE;
    check_bad_value(t, &call, APPEND_SLOTS, 0, rows);
    check_bad_value(t, &call, APPEND_SLOTS, 8, INT32_MAX);
    check_arbitrary_indices(t, &call, 8);
    note(t, "a repeated slot");
    *index_at(call.tensors[APPEND_SLOTS], 3) = *index_at(call.tensors[APPEND_SLOTS], 5);
    check(t, &call);
}

static void far_slots(trial *t, kv_format format) {
    const cache_tensors cache = new_cache(t, format, 0, PAGE, true);
    const op_tensor slots = blank(t, DCD_I32, SHAPE(FAR_PAGES));
    for (int i = 0; i < FAR_PAGES; i++) {
        open_page(t, cache, far_page(format, PAGE, i));
        set_value(slots, i, far_page(format, PAGE, i) * PAGE + PAGE - 1);
    }
    const op_call call = append_to(cache, normal(t, DCD_BF16, SHAPE(FAR_PAGES, MLA_KEY), 1), slots);
    check(t, &call);
}

/* In one step, against decoding the cache that the reference quantised. */
static void append_then_decode(trial *t, kv_format format) {
    enum { LENGTH = 100 };
    const op_call decode =
        build_mla(t, (mla_problem){format, .page_size = PAGE, .lengths = LIST(LENGTH)});
    const cache_tensors cache = {decode.tensors[MLA_KV], decode.tensors[MLA_KV_SCALE]};
    const op_tensor slots = blank(t, DCD_I32, SHAPE(LENGTH));
    for (int i = 0; i < LENGTH; i++)
        *index_at(slots, i) =
            *index_at(decode.tensors[MLA_BLOCK_TABLE], i / PAGE) * PAGE + i % PAGE;
    const op_tensor rows = normal(t, decode.tensors[MLA_Q].layout.dtype, SHAPE(LENGTH, MLA_KEY), 1);
    const op_call step[] = {append_to(cache, rows, slots), decode};
    const op_tensor out = decode.tensors[MLA_OUT];
    const op_tensor from_step =
        blank(t, out.layout.dtype, SHAPE(1, out.layout.shape[1], MLA_VALUE));

    poison(cache.kv);
    if (!run_calls(t, step, 2, true, DCD_OK)) return;
    copy_tensor(from_step, result_of(t, out));
    ref_store(&step[0], &step[0]);
    if (check(t, &decode))
        expect_same_bits(t, from_step, result_of(t, out), "out after mla_append");
}

SUITE(mla_append) {
    for (kv_format format = 0; format < FORMAT_COUNT; format++) {
        const char *name = FORMAT_NAMES[format];
        for (dcd_dtype dtype = DCD_F16; dtype <= DCD_BF16; dtype++) {
            const char *rows = dcd_dtype_name(dtype);
            if (begin(t, SMALL, "mla_append/%s/from_%s/dense_and_padded", name, rows)) {
                random_rows(t, format, dtype, 1);
                t->packing = PADDED;
                random_rows(t, format, dtype, 37);
            }
            if (begin(t, SMALL, "mla_append/%s/from_%s/signalling_nan_keeps_amax", name, rows))
                signalling_nan(t, format, dtype);
            if (begin(t, LARGE, "mla_append/%s/from_%s/every_code", name, rows))
                every_code(t, format, dtype);
        }
        if (begin(t, LARGE, "mla_append/%s/3000_rows", name))
            random_rows(t, format, DCD_BF16, 3000);
        if (begin(t, SMALL, "mla_append/%s/nan_stays_nan", name)) nan_rows(t, format);
        if (begin(t, SMALL, "mla_append/%s/bad_index_and_arbitrary_indices", name))
            bad_slots(t, format);
        if (begin(t, LARGE, "mla_append/%s/rows_beyond_2_31_and_2_32_bytes", name))
            far_slots(t, format);
        if (begin(t, SMALL, "mla_append/%s/racing_indices", name)) {
            const op_call call = build_append(t, format, DCD_BF16, 9);
            check_racing_indices(t, &call);
        }
        if (begin(t, SMALL, "mla_append/%s/then_decode", name)) append_then_decode(t, format);
    }
}
