/* The GEMVs' fused forms and any number of tokens. Names are KIND/fused/FORM/MxKxN, where M is the
 * width of `out`, and KIND/model/NAME/nN. */
#include "tests/conformance/gemv_problem.h"

#include <math.h>

static const char *const FORMS[] = {"none",     "norm",          "swiglu",          "norm_swiglu",
                                    "residual", "norm_residual", "swiglu_residual", "all"};
static const int TOKENS[] = {1, 2, 7, 8, 9, 16, 17, 33, 64, 100, 512};

static bool allows(const gemv_kind *kind, int form, int n) {
    return kind->x != DCD_E2M1 || (!(form & WITH_NORM) && n <= GEMV_MAX_TOKENS);
}

/* Every form at every N. The sizes and the dtype of `out` take turns. */
static void every_count(trial *t, const gemv_kind *kind, int form) {
    static const int sizes[][2] = {{77, 240}, {64, 512}, {131, 1168}, {200, 384}, {45, 2064}};
    static const dcd_dtype outs[] = {DCD_NO_DTYPE, DCD_F32, DCD_BF16};
    for (int i = 0; i < (int)COUNT_OF(TOKENS); i++) {
        const int *size = sizes[(i + form) % COUNT_OF(sizes)], n = TOKENS[i];
        const bool small = (i + form) % 5 < 2 && n <= 33;
        if (allows(kind, form, n) && begin(t, small ? SMALL : LARGE, "%s/fused/%s/%dx%dx%d",
                                           kind->name, FORMS[form], size[0], size[1], n))
            check_gemv(t, kind,
                       (gemv_problem){size[0], size[1], n, .out = outs[(i + form / 2) % 3],
                                      .blocked = i == 4, .form = form});
    }
}

/* With all that a plain GEMV can have: experts, none and a bad one, alpha for each row, a bias. */
static void with_everything(trial *t, const gemv_kind *kind, int form, int k, int n) {
    enum { M = 40, EXPERTS = 3 };
    op_call call =
        build_gemv(t, kind, (gemv_problem){M, k, n, EXPERTS, 4, .shared_x = n > 8, .form = form});
    const double alpha = usual_alpha(kind, k) / 4;
    call.tensors[GEMV_ALPHA] =
        uniform(t, DCD_F32, SHAPE(EXPERTS, (int64_t)2 * M), alpha / 2, 2 * alpha);
    call.tensors[GEMV_BIAS] = normal(t, DCD_BF16, SHAPE(EXPERTS, (int64_t)2 * M), 1);
    set_value(call.tensors[GEMV_EXPERT_IDS], 1, -1);
    check_bad_value(t, &call, GEMV_EXPERT_IDS, 2, EXPERTS);
    note(t, "a residual of another dtype");
    const op_tensor residual = call.tensors[GEMV_RESIDUAL];
    call.tensors[GEMV_RESIDUAL] = normal(t, DCD_F32, SHAPE(4, n, M), 3);
    check(t, &call);
    note(t, "in place");
    call.tensors[GEMV_OUT] = call.tensors[GEMV_RESIDUAL] = residual;
    check(t, &call);
}

/* Padding is zeros, and must stay so. A NaN stays in its token. */
static void odd_tokens(trial *t, const gemv_kind *kind, int n) {
    const op_call call =
        build_gemv(t, kind, (gemv_problem){48, 256, n, .form = WITH_NORM | WITH_SWIGLU});
    const op_tensor zeros = slice(call.tensors[GEMV_X], 1, n - 1, 1);
    ref_fill_bytes(&t->random, &zeros, 0, 0);
    poison(slice(slice(call.tensors[GEMV_X], 1, 1, 1), 2, 200, 1));
    check(t, &call);
}

/* As MLA's absorbed projections are: a matrix for each head, of tensors that lie by token. */
static void by_head(trial *t, const gemv_kind *kind, int n, int m, int k) {
    enum { HEADS = 5 };
    op_call call = build_gemv(t, kind, (gemv_problem){m, k, n, HEADS});
    for (const int *i = (const int[]){GEMV_X, GEMV_OUT, 0}; *i; i++) {
        dcd_layout *layout = &call.tensors[*i].layout;
        layout->strides[0] = layout->shape[2];
        layout->strides[1] = HEADS * layout->shape[2];
    }
    check(t, &call);
}

/* One token with rows of whole chunks, which CUDA has a kernel for. */
static void single_token(trial *t, const gemv_kind *kind, int all) {
    static const gemv_problem problems[] = {
        {77, 256},    {1, 768},         {1031, 1280},     {40, 9216},
        {20011, 256}, {300, 512, 1, 7}, {8, 256, 1, 120},
    };
    for (size_t i = 0; i < COUNT_OF(problems); i++) {
        gemv_problem p = problems[i];
        if (!begin(t, i < 2 ? SMALL : LARGE, "%s/single/%dx%d", kind->name, p.m, p.k)) continue;
        p.n = 1;
        for (int turn = 0; turn < 3; turn++) {
            p.form = turn == 0 ? all : turn == 1 ? all & ~WITH_SWIGLU : WITH_RESIDUAL;
            p.out = turn == 1 ? DCD_F32 : DCD_NO_DTYPE;
            t->packing = turn == 2 ? PADDED : DENSE;
            check_gemv(t, kind, p);
        }
    }
    if (begin(t, SMALL, "%s/single/everything", kind->name)) with_everything(t, kind, all, 512, 1);
    if (kind->x != DCD_BF16 || !begin(t, SMALL, "%s/single/extreme_activations", kind->name))
        return;
    op_call call =
        build_gemv(t, kind, (gemv_problem){32, 1024, 1, .out = DCD_F32, .form = WITH_RESIDUAL});
    ref_fill_bytes(&t->random, &call.tensors[GEMV_RESIDUAL], 0, 0);
    for (int power = -1; power <= 1; power++) {
        ref_fill_normal(&t->random, &call.tensors[GEMV_X], pow(1e20, power));
        check(t, &call);
    }
}

/* Few rows of many chunks. CUDA shares those out by tokens, and between two blocks along K. */
static void long_rows(trial *t, const gemv_kind *kind) {
    static const gemv_problem problems[] = {
        {1045, 8192, 2},
        {2171, 8208, 7},
        {45, 12288, 16},
        {1000, 8192, 21},
        {200, 8192, 5, 3},
        {2171, 9216, 8},
        {4500, 3072, 3, .form = WITH_NORM},
        {2300, 5120, 11, .form = EVERY_FORM},
    };
    for (size_t i = 0; i < COUNT_OF(problems); i++) {
        gemv_problem p = problems[i];
        p.form |= WITH_RESIDUAL;
        if (allows(kind, p.form, p.n) &&
            begin(t, LARGE, "%s/fused/long_rows/%dx%dx%d", kind->name, p.m, p.k, p.n))
            check_gemv(t, kind, p);
    }
}

/* On a card of some 130 SMs, CUDA shares each of these out in another way. */
static void many_tokens(trial *t, const gemv_kind *kind) {
    static const gemv_problem problems[] = {
        {8776, 464, 430}, /* in turns, with the last round cut by tokens */
        {4392, 320, 410, .form = EVERY_FORM},
        {8200, 192, 200, .out = DCD_F32, .form = WITH_NORM},
        {1000, 4160, 203, .form = WITH_RESIDUAL}, /* in clusters */
        {520, 8208, 50, .form = EVERY_FORM},
        {1400, 6160, 21, .out = DCD_F32},
        {100, 65552, 40, .form = WITH_NORM}, /* in runs */
    };
    for (size_t i = 0; i < COUNT_OF(problems); i++) {
        const gemv_problem p = problems[i];
        if (begin(t, LARGE, "%s/many_tokens/%dx%dx%d", kind->name, p.m, p.k, p.n))
            check_gemv(t, kind, p);
    }
}

static void model_widths(trial *t, const gemv_kind *kind) {
    static const struct {
        const char *name;
        int m, k, form, tokens[2];
    } layers[] = {
        {"qwen_35b_in", 12352, 2048, WITH_NORM, {1, 8}},
        {"qwen_35b_out", 2048, 4096, WITH_RESIDUAL, {1, 17}},
        {"qwen_35b_router", 257, 2048, WITH_NORM, {1, 512}},
        {"qwen_0.8b_up", 3584, 1024, WITH_NORM | WITH_SWIGLU, {4, 64}},
        {"qwen_0.8b_down", 1024, 3584, WITH_RESIDUAL, {2, 100}},
        {"deepseek_lite_down", 2048, 10944, WITH_RESIDUAL, {9}},
        {"smollm_up", 1536, 576, WITH_NORM | WITH_SWIGLU, {1, 512}},
        {"smollm_head", 49152, 576, WITH_NORM, {3}},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(layers); i++) {
        const int n = layers[i / 2].tokens[i % 2], m = layers[i / 2].m, form = layers[i / 2].form;
        if (n == 0 || !begin(t, LARGE, "%s/model/%s/n%d", kind->name, layers[i / 2].name, n))
            continue;
        op_call call = build_gemv(t, kind,
                                  (gemv_problem){m, layers[i / 2].k, n,
                                                 .out = m == 257 || m > 40000 ? DCD_F32 : DCD_BF16,
                                                 .form = form});
        if (form & WITH_RESIDUAL) call.tensors[GEMV_OUT] = call.tensors[GEMV_RESIDUAL];
        check(t, &call);
    }
}

SUITE(gemv_forms) {
    for (const gemv_kind *kind = GEMV_KINDS; kind->name; kind++) {
        const int all = kind->x == DCD_E2M1 ? EVERY_FORM & ~WITH_NORM : EVERY_FORM;
        for (int form = 0; form <= EVERY_FORM; form++) every_count(t, kind, form);
        for (packing gaps = DENSE; gaps <= SKEWED; gaps++)
            for (int n = 3; n <= 35; n += 32) {
                if (!allows(kind, all, n) ||
                    !begin(t, n == 3 ? SMALL : LARGE, "%s/fused/everything/%s/n%d", kind->name,
                           PACKING_NAMES[gaps], n))
                    continue;
                t->packing = gaps;
                with_everything(t, kind, all, 272, n);
            }
        single_token(t, kind, all);
        long_rows(t, kind);
        if (kind->x != DCD_BF16) continue;
        for (int n = 4; n <= 40; n += 36) {
            if (begin(t, SMALL, "%s/fused/zeros_and_nan/n%d", kind->name, n))
                odd_tokens(t, kind, n);
            if (begin(t, LARGE, "%s/by_head/n%d", kind->name, n)) {
                by_head(t, kind, n, 512, 128);
                by_head(t, kind, n, 128, 512);
            }
        }
        if (kind->w == DCD_F16 || kind->scale_rows == 1) continue;
        many_tokens(t, kind);
        model_widths(t, kind);
    }
    if (begin(t, LARGE, "gemv/bf16/fused/all/48x32x70000"))
        check_gemv(t, &GEMV_KINDS[3], (gemv_problem){48, 32, 70000, .form = EVERY_FORM});
    if (begin(t, SMALL, "fp8_gemv/batch_of_0"))
        check_gemv(t, &(gemv_kind){"", DCD_E4M3, DCD_BF16, 1}, (gemv_problem){8, 64, 0});
}
