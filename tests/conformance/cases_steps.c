/* Calls that follow each other with no wait between them, and calls with nothing to do. */
#include "tests/conformance/gdn_problem.h"
#include "tests/conformance/mla_problem.h"

#include <math.h>
#include <string.h>

static void expect_same_images(trial *t, const char *got, const char *wanted) {
    for (const span *w = t->memory.windows; w < t->memory.windows + t->memory.window_count; w++)
        expect(t, memcmp(got + w->offset, wanted + w->offset, (size_t)w->bytes) == 0,
               "the calls leave other bits than they do back to back");
}

/* Back to back, recorded, and checked one at a time, the calls must leave the same bits. Call
 * `offender`, if there is one, has a bad value in `tensor`. */
static void check_step(trial *t, const op_call *calls, int count, int offender, int tensor) {
    static char *together;
    if (!together) together = arena_new_image();
    const dcd_code code = offender < 0 ? DCD_OK : DCD_BAD_INDEX;
    if (!run_calls(t, calls, count, false, code)) return;
    arena_copy(&t->memory, together, t->memory.after);
    note(t, "recorded");
    if (run_calls(t, calls, count, true, code)) expect_same_images(t, t->memory.after, together);
    for (int i = 0; i < count; i++) {
        note(t, "call %d alone", i);
        if (i == offender ? check_bad_index(t, &calls[i], tensor) : check(t, &calls[i]))
            keep_results(t);
    }
    note(t, "one at a time");
    expect_same_images(t, t->memory.before, together);
}

/* From bf16 `x` [N, K] to a new `out` [N, m] of about the same size. */
static op_call projection(trial *t, op_id op, op_tensor x, int64_t m) {
    const int64_t k = x.layout.shape[1];
    op_call call = new_call(op);
    call.tensors[GEMV_X] = x;
    call.tensors[GEMV_OUT] = blank(t, DCD_BF16, SHAPE(x.layout.shape[0], m));
    call.tensors[GEMV_ALPHA] = scalar(t, 1 / sqrt((double)k));
    if (op == OP_GEMV) {
        call.tensors[GEMV_W] = normal(t, DCD_BF16, SHAPE(m, k), 1);
    } else {
        call.tensors[GEMV_W] = normal(t, DCD_E2M1, SHAPE(m, k / 2), 2);
        call.tensors[GEMV_W_SCALE] = uniform(t, DCD_E4M3, SHAPE(m, k / GEMV_GROUP), 0.1, 1);
    }
    return call;
}

/* Qwen3-Next's: projections, the convolution in place, the recurrence, a projection. */
static void linear_attention_layer(trial *t, int64_t key_heads, int64_t hidden) {
    enum { B = 2, S = 3, T = B * S };
    const int64_t heads = 2 * key_heads;
    const int64_t channels = (2 * key_heads + heads) * GDN_HEAD;
    op_call gdn = build_gdn(t, (gdn_problem){B, S, DCD_F32, (int)key_heads, (int)heads});
    op_call conv = build_gdn(t, (gdn_problem){B, S, .channels = (int)channels});
    const op_tensor x = normal(t, DCD_BF16, SHAPE(T, hidden), 1);
    const op_call qkvz = projection(t, OP_NVFP4_GEMV, x, channels + heads * GDN_HEAD);
    const op_call ba = projection(t, OP_GEMV, x, 2 * heads);

    const op_tensor mixed = slice(qkvz.tensors[GEMV_OUT], 1, 0, channels);
    conv.tensors[CONV_X] = conv.tensors[CONV_OUT] = gdn.tensors[GDN_MIXED_QKV] = mixed;
    gdn.tensors[GDN_B] = slice(ba.tensors[GEMV_OUT], 1, 0, heads);
    gdn.tensors[GDN_A] = slice(ba.tensors[GEMV_OUT], 1, heads, heads);
    gdn.tensors[GDN_OUTPUT_GATE].data = slice(qkvz.tensors[GEMV_OUT], 1, channels, 0).data;
    gdn.tensors[GDN_OUTPUT_GATE].layout.strides[0] = mixed.layout.strides[0];
    const op_tensor flat = {gdn.tensors[GDN_OUT].data,
                            dcd_dense(DCD_BF16, 2, (int64_t[]){T, heads * GDN_HEAD})};
    const op_call calls[] = {qkvz, ba, conv, gdn, projection(t, OP_NVFP4_GEMV, flat, hidden)};
    check_step(t, calls, COUNT_OF(calls), -1, 0);
}

/* Each reads what the one before wrote, under the same plan. */
static void chained_projections(trial *t, op_id op, int tokens, int size) {
    op_call calls[6];
    op_tensor x = normal(t, DCD_BF16, SHAPE(tokens, size), 1);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        calls[i] = projection(t, op, x, size);
        x = calls[i].tensors[GEMV_OUT];
    }
    check_step(t, calls, COUNT_OF(calls), -1, 0);
}

/* What a back end may launch together: two projections of one token, and its route and experts.
 * With a negative `live` the token is padding. */
static void single_token_layer(trial *t, int64_t hidden, int64_t experts, int top_k, int32_t live) {
    enum { WIDTH = 256 };
    const op_tensor x = normal(t, DCD_BF16, SHAPE(1, hidden), 1);
    const op_call wide = projection(t, OP_NVFP4_GEMV, x, 3 * hidden);
    op_call router = projection(t, OP_GEMV, x, experts + 1), route = new_call(OP_ROUTE);
    route.tensors[ROUTE_SCORES] = router.tensors[GEMV_OUT] =
        blank(t, DCD_F32, SHAPE(1, experts + 1));
    route.tensors[ROUTE_LIVE] = indices(t, SHAPE(1), &live);
    route.options[ROUTE_TOP_K] = top_k;
    route.options[ROUTE_NORMALIZE] = route.options[ROUTE_SHARED] =
        route.options[ROUTE_SHARED_GATE] = 1;
    add_outputs(t, &route);
    op_call mixture = new_call(OP_EXPERTS);
    op_tensor *tensors = mixture.tensors;
    tensors[EXPERTS_X] = tensors[EXPERTS_RESIDUAL] = tensors[EXPERTS_OUT] = x;
    tensors[EXPERTS_IDS] = route.tensors[ROUTE_IDS];
    tensors[EXPERTS_WEIGHTS] = route.tensors[ROUTE_WEIGHTS];
    tensors[EXPERTS_W_UP] =
        normal(t, DCD_BF16, SHAPE(experts + 1, (int64_t)2 * WIDTH, hidden), 0.1);
    tensors[EXPERTS_W_DOWN] = normal(t, DCD_BF16, SHAPE(experts + 1, hidden, WIDTH), 0.1);
    const op_call calls[] = {wide, router, route, mixture, router, route, mixture};
    check_step(t, calls, COUNT_OF(calls), -1, 0);
}

/* Three calls share one workspace and one tensor of lengths, which a copy fills before each. The
 * second one's are bad. */
static void attention_in_a_row(trial *t, int heads) {
    static const int32_t lengths[][2] = {{900, 3}, {-1, 500}, {70, 500}};
    const op_call first =
        build_mla(t, (mla_problem){KV_FP8, .heads = heads, .lengths = LIST(900, 500)});
    op_call calls[2 * COUNT_OF(lengths)];
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        op_call *copy = &calls[2 * i];
        op_call *decode = &calls[2 * i + 1];
        *copy = new_call(OP_COPY);
        copy->tensors[COPY_SRC] = indices(t, SHAPE(2), lengths[i]);
        copy->tensors[COPY_DST] = first.tensors[MLA_KV_LENS];
        *decode = first;
        decode->tensors[MLA_OUT] = decode->tensors[MLA_LSE] = (op_tensor){0};
        add_outputs(t, decode);
    }
    check_step(t, calls, COUNT_OF(calls), 3, MLA_KV_LENS);
}

/* Cuts the first axis of these tensors to `count`. The list ends with -1. */
static op_call cut(op_call call, int64_t count, const int *tensors) {
    for (; *tensors >= 0; tensors++) call.tensors[*tensors].layout.shape[0] = count;
    return call;
}
#define CUT(call, count, ...) cut(call, count, (const int[]){__VA_ARGS__, -1})

static op_call empty_call(trial *t, op_id op) {
    op_call call = new_call(op);
    op_tensor *tensors = call.tensors;
    switch (op) {
    case OP_MLA_DECODE:
        call = build_mla(t, (mla_problem){KV_BF16, .lengths = LIST(5)});
        return CUT(call, 0, MLA_Q, MLA_BLOCK_TABLE, MLA_KV_LENS, MLA_OUT, MLA_LSE);
    case OP_MLA_APPEND:
        tensors[APPEND_ROWS] = blank(t, DCD_BF16, SHAPE(0, MLA_KEY));
        tensors[APPEND_SLOTS] = blank(t, DCD_I32, SHAPE(0));
        tensors[APPEND_KV] = new_cache(t, KV_BF16, 1, 2, false).kv;
        return call;
    case OP_QUANTIZE_FP8:
        tensors[QUANTIZE_X] = blank(t, DCD_BF16, SHAPE(0, MLA_KEY));
        tensors[QUANTIZE_SCALE] = scalar(t, 0); /* as an unwritten inline output comes back */
        add_outputs(t, &call);
        return call;
    case OP_COPY:
        tensors[COPY_SRC] = tensors[COPY_DST] = normal(t, DCD_F32, SHAPE(3, 8), 1);
        tensors[COPY_SRC_ROWS] = tensors[COPY_DST_ROWS] = blank(t, DCD_I32, SHAPE(0));
        return call;
    case OP_GDN_DECODE:
        call = CUT(build_gdn(t, (gdn_problem){1, 1, DCD_F32}), 1, GDN_CU_SEQLENS);
        return CUT(call, 0, GDN_STATE_INDICES, GDN_NUM_ACCEPTED, GDN_MIXED_QKV, GDN_A, GDN_B,
                   GDN_OUTPUT_GATE, GDN_OUT);
    case OP_GDN_CONV:
        call = CUT(build_gdn(t, (gdn_problem){1, 1}), 1, GDN_CU_SEQLENS);
        return CUT(call, 0, GDN_STATE_INDICES, GDN_NUM_ACCEPTED, CONV_X, CONV_OUT);
    default:
        return projection(t, op, blank(t, DCD_BF16, SHAPE(0, 64)), 8);
    }
}

SUITE(step) {
    if (begin(t, SMALL, "step/linear_attention_layer/small")) linear_attention_layer(t, 1, 128);
    if (begin(t, LARGE, "step/linear_attention_layer/qwen3_next"))
        linear_attention_layer(t, 16, 2048);
    for (op_id op = OP_NVFP4_GEMV; op <= OP_GEMV; op++) {
        if (begin(t, SMALL, "%s/bf16/chained", op_table[op].name))
            chained_projections(t, op, 2, 512);
        if (begin(t, LARGE, "step/single/chained/%s", op_table[op].name))
            chained_projections(t, op, 1, 2048);
    }
    if (begin(t, SMALL, "step/single/experts/small")) single_token_layer(t, 256, 5, 2, -1);
    if (begin(t, LARGE, "step/single/experts/large")) single_token_layer(t, 512, 80, 8, 0);
    for (int heads = 16; heads <= 64; heads *= 4)
        if (begin(t, heads == 16 ? SMALL : LARGE, "mla_decode/fp8/in_a_row_with_an_offender/h%d",
                  heads))
            attention_in_a_row(t, heads);
    static const op_id ops[] = {OP_MLA_DECODE, OP_MLA_APPEND, OP_QUANTIZE_FP8, OP_NVFP4_GEMV,
                                OP_GEMV,       OP_COPY,       OP_GDN_DECODE,   OP_GDN_CONV};
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        if (begin(t, SMALL, "%s/batch_of_0", op_table[ops[i]].name)) {
            const op_call call = empty_call(t, ops[i]);
            check(t, &call);
        }
}
