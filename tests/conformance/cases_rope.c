/* The ops that turn heads: rope, gqa_append, and mla_append in its fused form. */
#include "tests/conformance/gqa_problem.h"

#include <math.h>
#include <stdlib.h>

enum { PAGE = 7, LAST_POSITION = 262144 };

/* The first token has the last position, and the second is padding. */
static void add_rotation(trial *t, op_call *call, int positions, int tokens, int pairs) {
    const op_tensor places = blank(t, DCD_I32, SHAPE(tokens));
    const op_tensor frequencies = blank(t, DCD_F32, SHAPE(pairs));
    for (int i = 0; i < tokens; i++)
        *index_at(places, i) = i == 1 ? -1 : (int32_t)ref_between(&t->random, 0, LAST_POSITION);
    *index_at(places, 0) = LAST_POSITION;
    for (int i = 0; i < pairs; i++) set_value(frequencies, i, 0.9 * pow(1e4, -1.0 * i / pairs));
    call->tensors[positions] = places;
    call->tensors[positions + 1] = frequencies;
}

static op_tensor distinct_slots(trial *t, int tokens, int pages) {
    int32_t *slots = shuffled(t, 0, pages * PAGE);
    if (tokens > 1) slots[1] = -1;
    const op_tensor made = indices(t, SHAPE(tokens), slots);
    free(slots);
    return made;
}

static void rope(trial *t, dcd_dtype dtype, int tokens, int heads, int columns, int pairs) {
    op_call call = new_call(OP_ROPE);
    call.tensors[ROPE_X] = normal(t, dtype, SHAPE(tokens, heads, columns), 1);
    add_rotation(t, &call, ROPE_POSITIONS, tokens, pairs);
    check(t, &call);
    note(t, "interleaved and scaled");
    call.options[ROPE_INTERLEAVED] = 1;
    call.options[ROPE_ROTATION_SCALE] = 1.37;
    check(t, &call);
}

/* q, k and v are slices of one projection. */
static op_call build_gqa_append(trial *t, gqa_sizes sizes, int tokens) {
    const int pages = tokens / PAGE + 2, heads = sizes.heads, kv = sizes.kv_heads;
    op_call call = new_call(OP_GQA_APPEND);
    const op_tensor all = normal(t, DCD_BF16, SHAPE(tokens, heads + 2L * kv, sizes.columns), 1.5);
    call.tensors[GQA_APPEND_Q] = slice(all, 1, 0, heads);
    call.tensors[GQA_APPEND_K] = slice(all, 1, heads, kv);
    call.tensors[GQA_APPEND_V] = slice(all, 1, heads + kv, kv);
    call.tensors[GQA_APPEND_SLOTS] = distinct_slots(t, tokens, pages);
    sizes.page_size = PAGE;
    add_gqa_caches(t, sizes, pages, call.tensors + GQA_APPEND_K_CACHE);
    add_outputs(t, &call);
    return call;
}

static void gqa_append(trial *t, gqa_sizes sizes, int tokens) {
    op_call call = build_gqa_append(t, sizes, tokens);
    check(t, &call);
    note(t, "turned whole");
    add_rotation(t, &call, GQA_APPEND_POSITIONS, tokens, sizes.columns / 2);
    check(t, &call);
    note(t, "normed, and a quarter turned");
    call.tensors[GQA_APPEND_Q_NORM] = normal(t, DCD_BF16, SHAPE(sizes.columns), 0.5);
    call.tensors[GQA_APPEND_K_NORM] = normal(t, DCD_F32, SHAPE(sizes.columns), 0.5);
    call.options[GQA_APPEND_NORM_OFFSET] = 1;
    call.options[GQA_APPEND_NORM_EPS] = 0.3;
    add_rotation(t, &call, GQA_APPEND_POSITIONS, tokens, sizes.columns / 8);
    check(t, &call);
    note(t, "in place, with 5 interleaved pairs and a norm of k alone");
    call.tensors[GQA_APPEND_Q_OUT] = call.tensors[GQA_APPEND_Q];
    call.tensors[GQA_APPEND_Q_NORM] = (op_tensor){0};
    call.tensors[GQA_APPEND_K_NORM] = normal(t, DCD_F16, SHAPE(sizes.columns), 0.5);
    call.options[GQA_APPEND_INTERLEAVED] = 1;
    call.options[GQA_APPEND_ROTATION_SCALE] = 1.2;
    add_rotation(t, &call, GQA_APPEND_POSITIONS, tokens, 5);
    check(t, &call);
}

static void gqa_bad_slots(trial *t, gqa_sizes sizes) {
    const op_call call = build_gqa_append(t, sizes, 9);
    check_bad_value(t, &call, GQA_APPEND_SLOTS, 8, 3 * PAGE);
    check_arbitrary_indices(t, &call, 8);
    check_racing_indices(t, &call);
}

/* q_out is the end of the rows of mla_decode's q. */
static void mla_append(trial *t, kv_format format, dcd_dtype dtype, int tokens, int heads) {
    const int pages = tokens / PAGE + 2;
    const cache_tensors cache = new_cache(t, format, pages, PAGE, false);
    op_call call = new_call(OP_MLA_APPEND);
    call.tensors[APPEND_ROWS] = normal(t, dtype, SHAPE(tokens, MLA_KEY), 3);
    call.tensors[APPEND_SLOTS] = distinct_slots(t, tokens, pages);
    call.tensors[APPEND_KV] = cache.kv;
    call.tensors[APPEND_KV_SCALE] = cache.scale;
    call.tensors[APPEND_NORM_WEIGHT] = normal(t, DCD_BF16, SHAPE(MLA_VALUE), 1);
    call.options[APPEND_NORM_EPS] = 0.5;
    check(t, &call);
    note(t, "turned");
    add_rotation(t, &call, APPEND_POSITIONS, tokens, MLA_ROPE / 2);
    call.tensors[APPEND_Q_ROPE] = normal(t, dtype, SHAPE(tokens, heads, MLA_ROPE), 1);
    call.tensors[APPEND_Q_OUT] =
        slice(blank(t, dtype, SHAPE(tokens, heads, MLA_KEY)), 2, MLA_VALUE, MLA_ROPE);
    check(t, &call);
    check_bad_value(t, &call, APPEND_SLOTS, 0, pages * PAGE);
    note(t, "interleaved, in place, with no norm");
    call.tensors[APPEND_NORM_WEIGHT] = (op_tensor){0};
    call.tensors[APPEND_Q_OUT] = call.tensors[APPEND_Q_ROPE];
    call.options[APPEND_INTERLEAVED] = 1;
    call.options[APPEND_ROTATION_SCALE] = 1.1;
    check(t, &call);
}

SUITE(rope) {
    if (begin(t, SMALL, "rope/bf16/whole")) rope(t, DCD_BF16, 5, 9, 64, 32);
    if (begin(t, SMALL, "rope/f16/partial_and_skewed")) {
        t->packing = SKEWED;
        rope(t, DCD_F16, 3, 2, 77, 11);
    }
    if (begin(t, SMALL, "rope/f16/widest")) rope(t, DCD_F16, 2, 3, 1030, ROPE_MAX_PAIRS);
    if (begin(t, LARGE, "rope/bf16/prompt")) rope(t, DCD_BF16, 600, 40, 128, 64);
    for (int i = 0; i < GQA_FORMATS; i++) {
        gqa_sizes sizes = gqa_format(i);
        const gqa_name name = name_gqa("gqa_append", sizes);
        sizes.heads_first = i % 2;
        if (begin(t, SMALL, "%s/3_tokens", name.text)) gqa_append(t, sizes, 3);
        if (begin(t, LARGE, "%s/prompt", name.text)) {
            t->packing = PADDED;
            gqa_append(t, sizes, 130);
        }
        if (begin(t, i % 4 ? LARGE : SMALL, "%s/bad_index", name.text)) gqa_bad_slots(t, sizes);
    }
    for (kv_format format = 0; format < FORMAT_COUNT; format++)
        if (begin(t, SMALL, "mla_append/%s/fused", FORMAT_NAMES[format]))
            mla_append(t, format, format == KV_F16 ? DCD_F16 : DCD_BF16, 4, format ? 3 : 20);
    if (begin(t, LARGE, "mla_append/bf16/fused/prompt")) mla_append(t, KV_BF16, DCD_BF16, 200, 128);
}
