/* The plain forms of the GEMVs. Weights take every code, and scales every code from 0 to 448. */
#include "tests/conformance/gemv_problem.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

enum { E4M3_ONE = 0x38, E4M3_TWO = 0x40, E4M3_NAN = 0x7F };

static const char *layout_name(bool blocked) { return blocked ? "blocked" : "plain"; }

static void shapes(trial *t, const gemv_kind *kind, bool blocked) {
    static const gemv_problem problems[] = {
        {.m = 128, .k = 256, .n = 1},    {.m = 77, .k = 240, .n = 1},
        {.m = 77, .k = 240, .n = 11},    {.m = 17, .k = 16, .n = 2},
        {.m = 130, .k = 1040, .n = 8},   {.m = 48, .k = 2048, .n = 16},
        {.m = 300, .k = 4112, .n = 3},   {.m = 5001, .k = 512, .n = 9},
        {.m = 24, .k = 65552, .n = 16},  {.m = 40000, .k = 48, .n = 1},
        {.m = 2200, .k = 2048, .n = 1},  {.m = 64, .k = 16384, .n = 4},
        {.m = 1030, .k = 7168, .n = 5},  {.m = 203, .k = 4288, .n = 1},
        {.m = 2200, .k = 2880, .n = 13}, {.m = 333, .k = 640, .n = 7},
    };
    static const dcd_dtype outs[] = {DCD_F32, DCD_NO_DTYPE, DCD_F32, DCD_F16, DCD_BF16};
    for (size_t i = 0; i < COUNT_OF(problems); i++) {
        gemv_problem p = problems[i];
        p.blocked = blocked;
        p.out = outs[(i + blocked) % COUNT_OF(outs)];
        if (begin(t, p.m * p.k < 200000 ? SMALL : LARGE, "%s/%s/%dx%dx%d", kind->name,
                  layout_name(blocked), p.m, p.k, p.n))
            check_gemv(t, kind, p);
    }
    for (packing gaps = PADDED; gaps <= SKEWED; gaps++) {
        if (!begin(t, SMALL, "%s/%s/%s", kind->name, layout_name(blocked), PACKING_NAMES[gaps]))
            continue;
        t->packing = gaps;
        check_gemv(t, kind, (gemv_problem){70, 528, 3, 2, .out = DCD_F32, .blocked = blocked});
        check_gemv(t, kind, (gemv_problem){33, 1024, 10, .blocked = blocked});
    }
}

/* The same call with one tensor at a time off its alignment. */
static void one_unaligned(trial *t, const gemv_kind *kind) {
    const gemv_problem p = {64, 512, 2, .out = DCD_F32};
    const op_call aligned = build_gemv(t, kind, p);
    t->packing = SKEWED;
    const op_call skewed = build_gemv(t, kind, p);
    for (int i = 0; i < op_table[aligned.op].tensor_count; i++) {
        op_call call = aligned;
        call.tensors[i] = skewed.tensors[i];
        note(t, "%s", op_table[call.op].tensors[i].name);
        if (call.tensors[i].layout.dtype) check(t, &call);
    }
}

/* A row of one value has no neighbours to hide a cancellation, so every term is positive. */
static void one_row(trial *t, const gemv_kind *kind) {
    const op_call call = build_gemv(t, kind, (gemv_problem){1, 1040, 3, .out = DCD_F32});
    for (int i = GEMV_W; i <= GEMV_X; i++) ref_fill_uniform(&t->random, &call.tensors[i], 0, 6);
    check(t, &call);
}

static void epilogues(trial *t, const gemv_kind *kind) {
    static const dcd_dtype types[] = {DCD_F32, DCD_BF16, DCD_F16};
    enum { EXPERTS = 3, M = 50, K = 272 };
    const double alpha = usual_alpha(kind, K);
    for (int i = 0; i < 3; i++) {
        if (!begin(t, SMALL, "%s/alpha_bias/%s", kind->name, dcd_dtype_name(types[i]))) continue;
        t->packing = (packing)i;
        op_call call = build_gemv(t, kind,
                                  (gemv_problem){M, K, 1 + 4 * i, EXPERTS, 2 * i,
                                                 types[(i + 1) % 3], .shared_x = i == 1});
        call.tensors[GEMV_BIAS] = normal(t, types[i], SHAPE(EXPERTS, M), 8);
        check(t, &call);
        for (int width = 1; width <= M; width += M - 1) {
            note(t, "alpha [E, %d]", width);
            call.tensors[GEMV_ALPHA] =
                uniform(t, DCD_F32, SHAPE(EXPERTS, width), -alpha, 2 * alpha);
            check(t, &call);
        }
    }
    if (begin(t, SMALL, "%s/2d_bytes_no_alpha", kind->name)) {
        op_call call = build_gemv(t, kind, (gemv_problem){M, K, 2, .out = DCD_F32});
        call.tensors[GEMV_ALPHA] = (op_tensor){0};
        for (op_tensor *x = call.tensors; x < call.tensors + OP_MAX_TENSORS; x++) {
            if (x->layout.dtype) *x = squeeze(*x, 0);
            if (dcd_dtype_size(x->layout.dtype) == 1) x->layout.dtype = DCD_U8;
        }
        check(t, &call);
    }
}

static void experts(trial *t, const gemv_kind *kind) {
    for (int shared = 0; shared < 2; shared++)
        if (begin(t, SMALL, "%s/experts/%s", kind->name, shared ? "shared_x" : "own_x")) {
            const op_call call = build_gemv(
                t, kind, (gemv_problem){72, 512, 2, 5, 6, .blocked = shared, .shared_x = shared});
            set_value(call.tensors[GEMV_EXPERT_IDS], 1, -1);
            set_value(call.tensors[GEMV_EXPERT_IDS], 5, INT32_MIN);
            check(t, &call);
            note(t, "other experts under the same recording");
            for (int l = 0; l < 6; l++) set_value(call.tensors[GEMV_EXPERT_IDS], l, 4 - l);
            check(t, &call);
        }
    if (begin(t, LARGE, "%s/experts/many", kind->name))
        check_gemv(t, kind, (gemv_problem){40, 128, 1, 64, .routed = 700});
    if (begin(t, LARGE, "%s/experts/moe", kind->name))
        check_gemv(t, kind, (gemv_problem){512, 2048, 1, 6, 8, .shared_x = true});
    if (begin(t, SMALL, "%s/repeated_rows", kind->name)) {
        op_call call = build_gemv(t, kind, (gemv_problem){40, 256, 4, 2, .out = DCD_F32});
        call.tensors[GEMV_W].layout.strides[0] = 0;
        call.tensors[GEMV_W].layout.strides[1] = 16;
        call.tensors[GEMV_X].layout.strides[1] = 0;
        check(t, &call);
    }

    const gemv_problem routed = {40, 144, 3, 4, .routed = 5};
    if (begin(t, SMALL, "%s/bad_index", kind->name)) {
        op_call call = build_gemv(t, kind, routed);
        call.tensors[GEMV_BIAS] = normal(t, DCD_F32, SHAPE(routed.experts, routed.m), 8);
        check_bad_value(t, &call, GEMV_EXPERT_IDS, 0, routed.experts);
        check_bad_value(t, &call, GEMV_EXPERT_IDS, 4, INT32_MAX);
        set_value(call.tensors[GEMV_EXPERT_IDS], 2, -1);
        check(t, &call);
    }
    if (begin(t, SMALL, "%s/arbitrary_indices", kind->name)) {
        const op_call call = build_gemv(t, kind, routed);
        check_arbitrary_indices(t, &call, 8);
    }
    if (begin(t, SMALL, "%s/racing_indices", kind->name)) {
        const op_call call = build_gemv(t, kind, routed);
        check_racing_indices(t, &call);
    }
}

/* The last expert's weights start past 2^32 bytes. */
static void far_expert(trial *t, const gemv_kind *kind) {
    op_call call = build_gemv(t, kind, (gemv_problem){64, 512, 2, 3, .routed = 3});
    const op_tensor near = call.tensors[GEMV_W];
    dcd_layout layout = near.layout;
    layout.strides[0] = (((int64_t)1 << 31) + 4096) / (int64_t)dcd_dtype_size(kind->w);
    call.tensors[GEMV_W] = sparse(t, layout);
    for (int e = 0; e < 3; e++) {
        copy_tensor(open_entry(t, call.tensors[GEMV_W], e), slice(near, 0, e, 1));
        set_value(call.tensors[GEMV_EXPERT_IDS], e, 2 - e);
    }
    check(t, &call);
}

/* Each N takes the last N of 16 tokens, so a token also moves within its call. */
static void token_counts(trial *t, const gemv_kind *kind, int m, int k) {
    const op_call whole =
        build_gemv(t, kind, (gemv_problem){m, k, GEMV_MAX_TOKENS, .out = DCD_F32});
    const op_tensor wanted = blank(t, DCD_F32, SHAPE(1, GEMV_MAX_TOKENS, m));
    for (int n = GEMV_MAX_TOKENS; n > 0; n--) {
        op_call call = whole;
        for (const int *i = (const int[]){GEMV_X, GEMV_X_SCALE, GEMV_OUT, 0}; *i; i++)
            if (call.tensors[*i].layout.dtype)
                call.tensors[*i] = slice(call.tensors[*i], 1, GEMV_MAX_TOKENS - n, n);
        note(t, "N = %d", n);
        const op_tensor got = result_of(t, call.tensors[GEMV_OUT]);
        if (n == GEMV_MAX_TOKENS || kind->x == DCD_E2M1) {
            if (check(t, &call) && n == GEMV_MAX_TOKENS) copy_tensor(wanted, got);
        } else if (run_calls(t, &call, 1, false, DCD_OK)) {
            expect_same_bits(t, got, slice(wanted, 1, GEMV_MAX_TOKENS - n, n), "against N = 16");
        }
    }
}

/* Matrix e has scale code e throughout and row m has weight code m, so a row of `out` is one scale
 * times the 16 weights. The two NaN scales spoil their own matrices alone. */
static void every_code(trial *t, const gemv_kind *kind, bool blocked, bool in_x) {
    enum { CODES = 256, K = 64 };
    op_call call = build_gemv(
        t, kind, (gemv_problem){16, K, in_x ? 16 : 1, CODES, .out = DCD_F32, .blocked = blocked});
    const op_tensor coded = call.tensors[in_x ? GEMV_X : GEMV_W];
    const op_tensor scales = call.tensors[in_x ? GEMV_X_SCALE : GEMV_W_SCALE];
    ref_fill_uniform(&t->random, &call.tensors[in_x ? GEMV_W : GEMV_X], 0.5, 6);
    for (int64_t row = 0; row < ref_row_count(&coded); row++) {
        memset(ref_row_at(&coded, row), (int)(row % 16 * 0x11), K / 2);
        for (int group = 0; group < K / GEMV_GROUP; group++)
            *scale_at(scales, row / 16, row % 16, group, K) = (uint8_t)(row / 16);
    }
    check(t, &call);
}

/* Matrix e has code e once, among zeros. A NaN spoils its own row alone. */
static void every_e4m3_code(trial *t, const gemv_kind *kind) {
    const op_call call = build_gemv(t, kind, (gemv_problem){2, 32, 1, 256, .out = DCD_F32});
    for (int64_t row = 0; row < 512; row++) {
        char *codes = ref_row_at(&call.tensors[GEMV_W], row);
        memset(codes, 0, 32);
        if (row % 2 == 0) codes[row / 2 % 32] = (char)(row / 2);
    }
    check(t, &call);
}

static void nan_scale(trial *t, const gemv_kind *kind, bool blocked) {
    enum { K = 496 };
    const op_call call = build_gemv(t, kind, (gemv_problem){77, K, 3, .blocked = blocked});
    *scale_at(call.tensors[GEMV_W_SCALE], 0, 5, 0, K) = E4M3_NAN;
    *scale_at(call.tensors[GEMV_W_SCALE], 0, 76, 30, K) = 0x80 | E4M3_NAN;
    if (kind->x == DCD_E2M1) *scale_at(call.tensors[GEMV_X_SCALE], 0, 1, 7, K) = E4M3_NAN;
    check(t, &call);
}

static void sum_beyond_f16(trial *t, const gemv_kind *kind) {
    const op_call call = build_gemv(t, kind, (gemv_problem){32, 4096, 2, .out = DCD_F16});
    ref_fill_uniform(&t->random, &call.tensors[GEMV_W], 3, 6);
    ref_fill_uniform(&t->random, &call.tensors[GEMV_X], 100, 60000);
    set_value(call.tensors[GEMV_ALPHA], 0, 1e-8);
    check(t, &call);
}

/* bf16 activations keep their whole range: nothing on the way may have f16's. */
static void extreme_activations(trial *t, const gemv_kind *kind) {
    const op_call call = build_gemv(t, kind, (gemv_problem){32, 512, 3, .out = DCD_F32});
    for (int n = 0; n < 3; n++) {
        const op_tensor token = slice(call.tensors[GEMV_X], 1, n, 1);
        ref_fill_normal(&t->random, &token, pow(1e20, n - 1));
    }
    check(t, &call);
}

/* The public task's inputs are bytes 0 to 3 with scales 0, 1 or 2, and its bound is on each value.
 */
static void public_inputs(trial *t, op_call *call, int k) {
    static const uint8_t choices[] = {0, E4M3_ONE, E4M3_TWO};
    call->tensors[GEMV_ALPHA] = (op_tensor){0};
    for (int i = GEMV_W; i <= GEMV_X; i++) ref_fill_bytes(&t->random, &call->tensors[i], 0, 3);
    for (int i = GEMV_W_SCALE; i <= GEMV_X_SCALE; i++) {
        const int64_t *shape = call->tensors[i == GEMV_W_SCALE ? GEMV_W : GEMV_X].layout.shape;
        for (int64_t row = 0; row < shape[0] * shape[1]; row++)
            for (int group = 0; group < k / GEMV_GROUP; group++)
                *scale_at(call->tensors[i], row / shape[1], row % shape[1], group, k) =
                    choices[ref_between(&t->random, 0, 2)];
    }
    const op_tensor out = call->tensors[GEMV_OUT];
    op_call exact = *call;
    exact.tensors[GEMV_OUT] = blank(t, DCD_F64, SHAPE(out.layout.shape[0], 1, out.layout.shape[2]));
    ref_store(&exact, &exact);
    note(t, "the task's own inputs");
    if (!run_calls(t, call, 1, false, DCD_OK)) return;
    for (int64_t i = 0; i < element_count(out); i++) {
        const double got = value_at(result_of(t, out), i);
        const double wanted = value_at(exact.tensors[GEMV_OUT], i);
        expect(t, fabs(got - wanted) <= 1e-3 + 1e-3 * fabs(wanted), "value %lld is %g, wanted %g",
               (long long)i, got, wanted);
    }
}

static void public_task(trial *t, const gemv_kind *kind) {
    static const int sizes[][3] = {{128, 256, 1},  {128, 1536, 1},  {128, 3072, 1},
                                   {256, 7168, 1}, {2432, 4608, 2}, {384, 7168, 2},
                                   {512, 512, 2},  {512, 4096, 2},  {512, 1536, 2}};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const int *size = sizes[i / 2];
        if (!begin(t, LARGE, "%s/public_task/%s/%dx%dx%d", kind->name, layout_name(i % 2), size[0],
                   size[1], size[2]))
            continue;
        op_call call =
            build_gemv(t, kind, (gemv_problem){size[0], size[1], 1, size[2], .blocked = i % 2});
        check(t, &call);
        public_inputs(t, &call, size[1]);
    }
}

static void scale_cases(trial *t, const gemv_kind *kind, bool blocked) {
    const char *layout = layout_name(blocked);
    if (begin(t, blocked ? LARGE : SMALL, "%s/%s/every_weight_and_scale_code", kind->name, layout))
        every_code(t, kind, blocked, false);
    if (kind->x == DCD_E2M1 && begin(t, LARGE, "%s/%s/every_x_and_scale_code", kind->name, layout))
        every_code(t, kind, blocked, true);
    if (begin(t, SMALL, "%s/%s/nan_scale_spoils_only_its_output", kind->name, layout))
        nan_scale(t, kind, blocked);
    if (blocked && begin(t, SMALL, "%s/blocked/nan_in_padding", kind->name))
        check_gemv(t, kind, (gemv_problem){129, 208, 1, 2, .blocked = true});
}

SUITE(gemv) {
    for (const gemv_kind *kind = GEMV_KINDS; kind->name; kind++) {
        const bool nvfp4 = kind->w == DCD_E2M1;
        for (int blocked = 0; blocked <= nvfp4; blocked++) {
            shapes(t, kind, blocked);
            if (nvfp4) scale_cases(t, kind, blocked);
        }
        if (kind->w == DCD_E4M3 && begin(t, SMALL, "%s/every_weight_code", kind->name))
            every_e4m3_code(t, kind);
        epilogues(t, kind);
        experts(t, kind);
        if (begin(t, LARGE, "%s/one_tensor_unaligned", kind->name)) one_unaligned(t, kind);
        if (begin(t, SMALL, "%s/one_row", kind->name)) one_row(t, kind);
        if (begin(t, LARGE, "%s/far_expert", kind->name)) far_expert(t, kind);
        if (begin(t, SMALL, "%s/tokens_1_to_16/40x272", kind->name)) token_counts(t, kind, 40, 272);
        if (begin(t, LARGE, "%s/tokens_1_to_16/70x2336", kind->name))
            token_counts(t, kind, 70, 2336);
        if (begin(t, LARGE, "%s/tokens_1_to_16/96x16384", kind->name))
            token_counts(t, kind, 96, 16384);
        if (begin(t, LARGE, "%s/tokens_1_to_16/2200x1024", kind->name))
            token_counts(t, kind, 2200, 1024);
        if (begin(t, LARGE, "%s/tokens_1_to_16/75x768", kind->name)) token_counts(t, kind, 75, 768);
        /* With little shared memory, CUDA cuts the rows of a tall matrix into 4 parts, or 2. */
        for (int m = 8400; nvfp4 && kind->x == DCD_BF16 && m <= 25200; m += 16800)
            if (begin(t, LARGE, "%s/tokens_1_to_16/%dx1280", kind->name, m))
                token_counts(t, kind, m, 1280);
        if (begin(t, LARGE, "%s/sum_beyond_f16_before_alpha", kind->name)) sum_beyond_f16(t, kind);
        if (kind->x == DCD_BF16 && begin(t, SMALL, "%s/extreme_activations", kind->name))
            extreme_activations(t, kind);
        if (kind->x == DCD_E2M1) public_task(t, kind);
    }
}
