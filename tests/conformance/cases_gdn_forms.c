/* gdn_decode and gdn_conv with one slot a request: prompts, the fused convolution, and the log. */
#include "tests/conformance/gdn_problem.h"

#include <math.h>

#define INTS(...) ((const int[]){__VA_ARGS__})
#define LENGTHS(...) .batch = COUNT_OF(INTS(__VA_ARGS__)), .lengths = INTS(__VA_ARGS__)

typedef struct named_problem {
    const char *name;
    case_size size;
    gdn_problem problem;
} named_problem;

/* The first two have no more tokens than requests, which is how a plan tells decoding. */
static const named_problem PASSES[] = {
    {"one_token", SMALL, {LENGTHS(1)}},
    {"decoding", SMALL, {LENGTHS(1, 0, 3, 0, 1, 0, 0), .unowned = 1}},
    {"short", SMALL, {LENGTHS(2, 7, 8)}},
    {"mixed", SMALL, {LENGTHS(1, 17, 0, 16, 35), .unowned = 3}},
    {"prompt_among_padding", LARGE, {40, .lengths = (const int[40]){0, 1, 37}}},
    {"prompts", LARGE, {LENGTHS(17, 17, 17, 33, 31, 32, 129, 1, 400), .unowned = 150}},
    {"qwen3.5/decoding", LARGE, {LENGTHS(1, 1, 1, 1), .key_heads = 16, .value_heads = 48}},
    {"qwen3.5/pass", LARGE, {LENGTHS(1, 1, 130), .key_heads = 16, .value_heads = 32}},
    {"2100_tokens", LARGE, {LENGTHS(2100), .key_heads = 2, .value_heads = 2}},
    {"many_requests", LARGE, {600, .lengths = (const int[600]){1, [300] = 700, 1, 20}}},
};

static void check_gdn(trial *t, gdn_problem problem) {
    const op_call call = build_gdn(t, problem);
    check(t, &call);
}

static void check_conv(trial *t, gdn_problem problem) {
    op_call call = build_gdn(t, problem);
    check(t, &call);
    note(t, "in place");
    call.tensors[CONV_OUT] = call.tensors[CONV_X];
    check(t, &call);
}

/* The reference cannot tell how a convolved value is rounded, so the two ops are the yardstick. */
static void check_fused(trial *t, gdn_problem problem) {
    problem.convolves = true;
    const op_call fused = build_gdn(t, problem);
    static const int results[] = {GDN_OUT, GDN_STATE, GDN_CONV_STATE};
    op_call calls[2] = {new_call(OP_GDN_CONV), fused};
    op_tensor *conv = calls[0].tensors;
    op_tensor *decode = calls[1].tensors;
    op_tensor wanted[COUNT_OF(results)];
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        const dcd_layout *layout = &decode[results[i]].layout;
        const int64_t *n = layout->shape;
        wanted[i] = blank(t, layout->dtype, (dims){layout->ndim, {n[0], n[1], n[2], n[3]}});
        copy_tensor(wanted[i], decode[results[i]]);
        decode[results[i]] = wanted[i];
    }
    conv[GDN_STATE_INDICES] = decode[GDN_STATE_INDICES];
    conv[GDN_CU_SEQLENS] = decode[GDN_CU_SEQLENS];
    conv[CONV_X] = decode[GDN_MIXED_QKV];
    for (int i = 0; i < 3; i++) {
        conv[CONV_WEIGHT + i] = decode[GDN_CONV_WEIGHT + i];
        decode[GDN_CONV_WEIGHT + i] = (op_tensor){0};
    }
    add_outputs(t, &calls[0]);
    decode[GDN_MIXED_QKV] = conv[CONV_OUT];
    if (!run_calls(t, calls, 2, true, DCD_OK)) return;
    keep_results(t);
    if (!check(t, &fused)) return;
    for (size_t i = 0; i < COUNT_OF(results); i++)
        expect_same_bits(t, result_of(t, fused.tensors[results[i]]), wanted[i],
                         op_table[OP_GDN_DECODE].tensors[results[i]].name);
}

static void passes(trial *t) {
    static const dcd_dtype states[] = {DCD_F32, DCD_BF16, DCD_F16};
    for (size_t i = 0; i < COUNT_OF(PASSES); i++) {
        const char *name = PASSES[i].name;
        gdn_problem problem = PASSES[i].problem;
        for (packing p = DENSE; p <= SKEWED; p++) {
            if (!begin(t, PASSES[i].size, "gdn_conv/plain/%s/%s", name, PACKING_NAMES[p])) continue;
            t->packing = p;
            problem.channels = problem.key_heads == 16 ? 8192 : 70 + (p == SKEWED);
            problem.channels_first = p == PADDED;
            check_conv(t, problem);
        }
        for (size_t s = 0; s < (i < 4 ? COUNT_OF(states) : 1); s++) {
            problem.state = states[s];
            problem.channels_first = (i + s) % 2;
            const case_size size = s == 0 || i % 2 ? PASSES[i].size : LARGE;
            if (begin(t, size, "gdn_decode/plain/%s/%s", dcd_dtype_name(states[s]), name)) {
                t->packing = (i + s) % 2 ? PADDED : DENSE;
                check_gdn(t, problem);
            }
            if (s == 0 && begin(t, size, "gdn_decode/fused/%s", name)) {
                t->packing = i % 3 == 1 ? PADDED : DENSE;
                check_fused(t, problem);
            }
        }
    }
    for (int width = 1; width <= GDN_MAX_DRAFTS; width *= 4)
        if (begin(t, SMALL, "gdn_conv/drafts_in_one_slot/s%d", width))
            check_conv(t, (gdn_problem){LENGTHS(width, 1, 0, (width + 1) / 2), .width = width,
                                        .channels_first = width > 1});
    if (begin(t, SMALL, "gdn_decode/f32/one_draft_in_one_slot"))
        check_gdn(t, (gdn_problem){LENGTHS(1, 0, 1), .width = 1, .state = DCD_F32});
}

/* What a chunk's matrices like least. */
static void hard_prompts(trial *t) {
    enum { TOKENS = 50, HEADS = 4 };
    const gdn_problem problem = {LENGTHS(TOKENS), .state = DCD_F32, .value_heads = HEADS};
    if (begin(t, SMALL, "gdn_decode/plain/f32/extreme_gates")) {
        static const double values[] = {-100, -20, 19, 21, 100, 1e4, -8, -12, 0, 3, -1};
        const op_call call = build_gdn(t, problem);
        for (int i = 0; i < TOKENS * HEADS; i++) {
            set_value(call.tensors[GDN_A], i, values[ref_between(&t->random, 0, 10)]);
            set_value(call.tensors[GDN_B], i, values[ref_between(&t->random, 6, 10)]);
        }
        check(t, &call);
    }
    if (begin(t, SMALL, "gdn_decode/plain/f32/one_key_again_and_again")) {
        const op_call call = build_gdn(t, problem);
        const op_tensor keys = slice(call.tensors[GDN_MIXED_QKV], 1, GDN_HEAD, GDN_HEAD);
        for (int i = 1; i < TOKENS; i++) copy_tensor(slice(keys, 0, i, 1), slice(keys, 0, 0, 1));
        ref_fill_uniform(&t->random, &call.tensors[GDN_B], 3, 9);
        ref_fill_uniform(&t->random, &call.tensors[GDN_A_LOG], -9, -4);
        check(t, &call);
    }
    if (begin(t, SMALL, "gdn_decode/plain/f32/zero_tiny_and_huge_vectors")) {
        static const double deviations[] = {0, 1e-4, 300};
        const op_call call = build_gdn(t, problem);
        for (int i = 0; i < TOKENS; i += 2) {
            const op_tensor token = slice(call.tensors[GDN_MIXED_QKV], 0, i, 1);
            ref_fill_normal(&t->random, &token, deviations[i % 3]);
        }
        check(t, &call);
    }
    if (begin(t, LARGE, "gdn_decode/plain/f32/8192_tokens_with_no_decay")) {
        const op_call call = build_gdn(t, (gdn_problem){LENGTHS(8192), .state = DCD_F32});
        ref_fill_uniform(&t->random, &call.tensors[GDN_A_LOG], -30, -20);
        check(t, &call);
    }
}

static void logs(trial *t) {
    const named_problem problems[] = {
        {"single_tokens", SMALL, {LENGTHS(1, 1, 1, 1, 0), .logged = INTS(0, 7, 15, 16, 3)}},
        {"prompts", SMALL, {LENGTHS(16, 16, 17, 40, 5), .logged = INTS(0, 1, 16, 0, 12)}},
        {"long_among_padding",
         SMALL,
         {40, .lengths = (const int[40]){1, 35, 3}, .logged = (const int[40]){2, 5, 14}}},
        {"drafts/s4", SMALL, {LENGTHS(4, 4, 2, 4), .width = 4, .logged = INTS(0, 12, 15, 13)}},
        {"drafts/s16", LARGE, {LENGTHS(16, 16, 9, 1), .width = 16, .logged = INTS(0, 16, 7, 15)}},
        {"convolved", SMALL, {LENGTHS(1, 1, 1), .logged = INTS(16, 0, 2), .convolves = true}},
        {"qwen3.5",
         LARGE,
         {LENGTHS(1, 1, 50), .logged = INTS(16, 5, 9), .key_heads = 16, .value_heads = 32,
          .convolves = true}},
    };
    for (size_t i = 0; i < COUNT_OF(problems); i++)
        for (dcd_dtype state = DCD_F32; state <= (i ? DCD_F32 : DCD_F16); state++) {
            if (!begin(t, problems[i].size, "gdn_decode/log/%s/%s", dcd_dtype_name(state),
                       problems[i].name))
                continue;
            t->packing = i % 2 ? PADDED : DENSE;
            gdn_problem problem = problems[i].problem;
            problem.state = state;
            op_call call = build_gdn(t, problem);
            check(t, &call);
            note(t, "below log_batch");
            call.options[GDN_LOG_BATCH] = problem.batch + 1;
            check(t, &call);
        }
    const gdn_problem drafts = {LENGTHS(2, 3), .width = 3, .state = DCD_F32, .logged = INTS(5, 9)};
    if (begin(t, SMALL, "gdn_decode/log/bad_index/accepted_and_drafts")) {
        const op_call call = build_gdn(t, drafts);
        check_bad_value(t, &call, GDN_NUM_ACCEPTED, 1, 5);
        check_bad_value(t, &call, GDN_NUM_ACCEPTED, 0, 17);
    }
    for (int log_batch = 0; log_batch <= 3; log_batch += 3) {
        if (!begin(t, SMALL, "gdn_decode/log/bad_index/counts/log_batch_%d", log_batch)) continue;
        op_call call =
            build_gdn(t, (gdn_problem){LENGTHS(1, 1), .state = DCD_F32, .logged = INTS(5, 9)});
        const int32_t slot = *index_at(call.tensors[GDN_STATE_INDICES], 0);
        const op_tensor out = slice(call.tensors[GDN_OUT], 0, 0, 1);
        const op_tensor log = slice(call.tensors[GDN_LOG], 0, slot, 1);
        const op_tensor zeros = uniform(t, DCD_BF16, SHAPE(1, 2, GDN_HEAD), 0, 0);
        call.options[GDN_LOG_BATCH] = log_batch;
        poison(log);
        set_value(log, LOG_NOTES * GDN_HEAD + LOG_KEPT, 17);
        set_value(log, LOG_NOTES * GDN_HEAD + LOG_DRAFTS, 0);
        if (!run_calls(t, &call, 1, false, DCD_BAD_INDEX)) continue;
        expect_same_bits(t, result_of(t, out), zeros, "out");
        expect_same_bits(t, result_of(t, log), log, "log");
    }
}

/* With each of the kernels, which T and a log choose. */
static void bad_indices(trial *t) {
    const named_problem problems[] = {
        {"gdn_conv/plain", SMALL, {LENGTHS(1, 40, 2), .channels = 20}},
        {"gdn_decode/fused/decoding",
         SMALL,
         {LENGTHS(1, 1, 1), .state = DCD_F32, .convolves = true}},
        {"gdn_decode/plain/f32", LARGE, {LENGTHS(1, 20, 2), .state = DCD_F32, .value_heads = 1}},
        {"gdn_decode/log/decoding",
         LARGE,
         {LENGTHS(1, 1, 1), .state = DCD_F32, .logged = INTS(16, 3, 0), .convolves = true}},
        {"gdn_decode/log/f32",
         SMALL,
         {LENGTHS(1, 18, 2), .state = DCD_F32, .value_heads = 1, .logged = INTS(16, 3, 0),
          .convolves = true}},
    };
    for (const named_problem *p = problems; p < problems + COUNT_OF(problems); p++) {
        if (begin(t, p->size, "%s/bad_index", p->name)) {
            const op_call call = build_gdn(t, p->problem);
            check_bad_value(t, &call, GDN_STATE_INDICES, 1, 5);
            check_bad_value(t, &call, GDN_CU_SEQLENS, 3, 99);
            *index_at(call.tensors[GDN_STATE_INDICES], 1) = -1;
            check(t, &call);
        }
        for (int racing = 0; racing < 2; racing++) {
            if (!begin(t, LARGE, "%s/%s_indices", p->name, racing ? "racing" : "arbitrary"))
                continue;
            const op_call call = build_gdn(t, p->problem);
            ref_fill_normal(&t->random, &call.tensors[p->problem.state ? GDN_MIXED_QKV : CONV_X],
                            1);
            for (int slot = 0; slot < 5; slot++) {
                fill_slot(t, &call, slot);
                if (p->problem.logged) fill_log(t, &call, slot, 4 * slot, 0);
            }
            if (racing)
                check_racing_indices(t, &call);
            else
                check_arbitrary_indices(t, &call, 24);
        }
    }
}

SUITE(gdn_forms) {
    passes(t);
    hard_prompts(t);
    logs(t);
    bad_indices(t);
}
