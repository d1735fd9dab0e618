/* experts. Names are experts/FORMAT/WHAT. */
#include "tests/conformance/gemv_problem.h"

#include <math.h>
#include <stdlib.h>

typedef struct format {
    const char *name;
    dcd_dtype up, down;
    int scale_rows;
} format;

static const format FORMATS[] = {
    {"nvfp4", DCD_E2M1, DCD_E2M1},
    {"bf16", DCD_BF16, DCD_BF16},
    {"fp8_blocks", DCD_E4M3, DCD_E4M3, GEMV_BLOCK},
    {"fp8", DCD_E4M3, DCD_E4M3},
    {"fp8_rows", DCD_E4M3, DCD_E4M3, 1},
    {"f16", DCD_F16, DCD_F16},
    {"nvfp4_then_fp8", DCD_E2M1, DCD_E4M3, GEMV_BLOCK},
};
enum { COMMON_FORMATS = 3 };

typedef struct problem {
    int tokens, hidden, width, experts;
    int picks; /* 0: no expert_ids */
    int form;  /* WITH_NORM and WITH_RESIDUAL */
} problem;

/* Its scales and its alpha follow it. Sums come to about 2. */
static void add_stack(trial *t, op_tensor *tensors, dcd_dtype dtype, int scale_rows, dims stack) {
    const int64_t *size = stack.extents, kind = ref_between(&t->random, 0, 2);
    const double alpha = 2 / sqrt((double)size[2]) / deviation_of(dtype);
    tensors[0] = new_matrices(t, dtype, (int)size[0], (int)size[1], (int)size[2]);
    tensors[1] = new_scales(t, dtype, scale_rows, false, stack);
    tensors[2] = kind == 0 ? scalar(t, alpha)
                           : uniform(t, DCD_F32, SHAPE(size[0], kind == 1 ? 1 : size[1]), alpha / 2,
                                     1.5 * alpha);
}

static op_call build_experts(trial *t, const format *f, problem p) {
    op_call call = new_call(OP_EXPERTS);
    op_tensor *tensors = call.tensors;
    const packing gaps = t->packing;
    t->packing = gaps == SKEWED ? PADDED : gaps;
    tensors[EXPERTS_X] = normal(t, DCD_BF16, SHAPE(p.tokens, p.hidden), 1);
    t->packing = gaps;
    add_stack(t, &tensors[EXPERTS_W_UP], f->up, f->scale_rows,
              SHAPE(p.experts, (int64_t)2 * p.width, p.hidden));
    add_stack(t, &tensors[EXPERTS_W_DOWN], f->down, f->scale_rows,
              SHAPE(p.experts, p.hidden, p.width));
    if (p.picks) {
        tensors[EXPERTS_IDS] = blank(t, DCD_I32, SHAPE(p.tokens, p.picks));
        tensors[EXPERTS_WEIGHTS] = uniform(t, DCD_F32, SHAPE(p.tokens, p.picks), 0.1, 1);
    }
    for (int64_t token = 0; token < p.tokens; token++) {
        int32_t *order = shuffled(t, 0, p.experts);
        for (int i = 0; i < p.picks; i++)
            *index_at(tensors[EXPERTS_IDS], token * p.picks + i) = order[i % p.experts];
        free(order);
        const op_tensor x = slice(tensors[EXPERTS_X], 0, token, 1);
        const double size = pow(3, (double)(token % 5 - 2));
        if (p.form & WITH_NORM) ref_fill_uniform(&t->random, &x, -size, size);
    }
    if (p.form & WITH_NORM) {
        tensors[EXPERTS_NORM_WEIGHT] = new_norm_weight(t, p.hidden);
        call.options[EXPERTS_NORM_OFFSET] = (double)ref_between(&t->random, 0, 1);
        call.options[EXPERTS_NORM_EPS] = 0.01;
    }
    if (p.form & WITH_RESIDUAL)
        tensors[EXPERTS_RESIDUAL] = normal(t, DCD_BF16, SHAPE(p.tokens, p.hidden), 2);
    add_outputs(t, &call);
    return call;
}

static void check_experts(trial *t, const format *f, problem p) {
    const op_call call = build_experts(t, f, p);
    check(t, &call);
}

/* As in a model: the hidden state is x, the residual and out. */
static void check_in_place(trial *t, const format *f, problem p) {
    p.form = WITH_NORM;
    op_call call = build_experts(t, f, p);
    call.tensors[EXPERTS_OUT] = call.tensors[EXPERTS_RESIDUAL] = call.tensors[EXPERTS_X];
    check(t, &call);
}

static void every_count(trial *t, const format *f) {
    static const int tokens[] = {1, 2, 7, 8, 9, 16, 17, 33, 64, 100, 512, 32};
    static const int sizes[][4] = {
        {128, 64, 6, 3}, {208, 48, 4, 2}, {272, 144, 9, 4}, {512, 256, 12, 5}};
    static const int forms[] = {WITH_NORM | WITH_RESIDUAL, 0, WITH_NORM, WITH_RESIDUAL, EVERY_FORM};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        const int *size = sizes[(i + (size_t)(f - FORMATS)) % 4];
        if (begin(t, tokens[i] <= 33 && size[0] < 256 ? SMALL : LARGE, "experts/%s/%dx%d/t%d",
                  f->name, size[0], size[1], tokens[i]))
            check_experts(t, f,
                          (problem){tokens[i], size[0], size[1], size[2], size[3], forms[i % 5]});
    }
}

/* An expert that nobody names, and the weight of a pick of none, may be NaN. */
static void odd_picks(trial *t, const format *f, int tokens, int width) {
    enum { PICKS = 3, EXPERTS = 5 };
    op_call call =
        build_experts(t, f, (problem){tokens, 4 * width, width, EXPERTS, PICKS, WITH_RESIDUAL});
    const op_tensor ids = call.tensors[EXPERTS_IDS];
    note(t, "every pick names one expert");
    for (int i = 0; i < tokens * PICKS; i++) set_value(ids, i, 3);
    poison(slice(call.tensors[f->up == DCD_E2M1 ? EXPERTS_W_UP_SCALE : EXPERTS_W_UP], 0, 0, 1));
    check(t, &call);
    note(t, "repeats and gaps, and a padding token");
    for (int i = 0; i < tokens * PICKS; i++) {
        const bool none = i < (tokens > 1 ? PICKS : 1) || ref_between(&t->random, 0, 3) == 0;
        set_value(ids, i,
                  none ? (i % 2 ? -1 : INT32_MIN)
                       : (double)ref_between(&t->random, 1, EXPERTS - 1));
        if (none) set_value(call.tensors[EXPERTS_WEIGHTS], i, NAN);
    }
    if (tokens > 1) poison(slice(call.tensors[EXPERTS_X], 0, 0, 1));
    check(t, &call);
    note(t, "no picks at all, and no weights");
    call.tensors[EXPERTS_WEIGHTS] = (op_tensor){0};
    check(t, &call);
    for (int i = 0; i < tokens * PICKS; i++) set_value(ids, i, -1);
    check(t, &call);
}

/* A dense feed-forward network is one expert, whose axis may be left out. */
static void dense(trial *t, const format *f, int tokens) {
    check_experts(t, f, (problem){tokens, 128, 48, 3});
    op_call call = build_experts(t, f, (problem){tokens, 144, 160, 1, .form = WITH_NORM});
    call.tensors[EXPERTS_WEIGHTS] = uniform(t, DCD_F32, SHAPE(tokens, 1), 0.1, 1);
    call.tensors[EXPERTS_DOWN_ALPHA] = (op_tensor){0};
    for (op_tensor *x = &call.tensors[EXPERTS_W_UP]; x <= &call.tensors[EXPERTS_W_DOWN_SCALE];
         x++) {
        if (x->layout.ndim == 3) *x = squeeze(*x, 0);
        if (dcd_dtype_size(x->layout.dtype) == 1) x->layout.dtype = DCD_U8;
    }
    note(t, "2-D bytes");
    check(t, &call);
}

static void index_cases(trial *t, const format *f, int tokens, int width) {
    const problem p = {tokens, 2 * width, width, 4, 2, WITH_RESIDUAL};
    if (begin(t, SMALL, "experts/%s/bad_index/t%d", f->name, tokens)) {
        const op_call call = build_experts(t, f, p);
        check_bad_value(t, &call, EXPERTS_IDS, 0, p.experts);
        check_bad_value(t, &call, EXPERTS_IDS, 2 * tokens - 1, INT32_MAX);
        check_arbitrary_indices(t, &call, 4);
    }
    if (begin(t, f == FORMATS ? SMALL : LARGE, "experts/%s/racing_indices/t%d", f->name, tokens)) {
        const op_call call = build_experts(t, f, p);
        check_racing_indices(t, &call);
    }
}

/* Real widths, but fewer experts; and all of the experts, but narrow. */
static void model_cases(trial *t, const format *f) {
    static const struct {
        const char *name;
        problem p;
    } layers[] = {
        {"qwen_35b", {1, 2048, 512, 10, 9}},
        {"qwen_35b", {8, 2048, 512, 12, 9}},
        {"qwen_35b", {32, 2048, 512, 24, 9}},
        {"qwen_35b", {100, 2048, 512, 6, 3}},
        {"deepseek_lite", {4, 2048, 1408, 4, 3}},
        {"glm_flash", {1, 2048, 1536, 5, 5}},
        {"glm_flash", {19, 2048, 1536, 3, 2}},
        {"glm_flash", {65, 2048, 1536, 3, 2}},
        {"ragged", {1, 704, 448, 5, 4}},
        {"ragged", {13, 2880, 320, 20, 4}},
        {"few_tiles", {9, 192, 1408, 40, 6}},
        {"odd_tiles", {30, 2304, 640, 16, 3}},
        {"many", {1, 128, 64, 513, 11}},
        {"many", {16, 128, 64, 257, 9}},
        {"many", {32, 128, 64, 1024, 16}},
        {"many", {64, 128, 64, 1024, 8}},
        {"many", {512, 128, 64, 513, 11}},
        {"most", {70, 64, 16, EXPERTS_MAX, EXPERTS_MAX_PICKS}},
    };
    for (size_t i = 0; i < COUNT_OF(layers); i++)
        if (begin(t, LARGE, "experts/%s/model/%s/t%d", f->name, layers[i].name, layers[i].p.tokens))
            check_in_place(t, f, layers[i].p);
}

SUITE(experts) {
    for (const format *f = FORMATS; f < FORMATS + COUNT_OF(FORMATS); f++) {
        const bool common = f < FORMATS + COMMON_FORMATS;
        every_count(t, f);
        for (int tokens = 3; tokens <= 67; tokens += 64) {
            const case_size size = tokens == 3 || f == FORMATS ? SMALL : LARGE;
            if (begin(t, size, "experts/%s/odd_picks/t%d", f->name, tokens))
                odd_picks(t, f, tokens, 32);
            if (begin(t, size, "experts/%s/dense/t%d", f->name, tokens)) dense(t, f, tokens);
            for (packing gaps = DENSE; gaps <= SKEWED; gaps++) {
                if (!begin(t, size, "experts/%s/in_place/%s/t%d", f->name, PACKING_NAMES[gaps],
                           tokens))
                    continue;
                t->packing = gaps;
                check_in_place(t, f, (problem){tokens, 144, 80, 3, 2});
            }
            if (common) index_cases(t, f, tokens, 32);
        }
        for (int tokens = 27; tokens <= (common ? 59 : 27); tokens += 32) {
            if (begin(t, LARGE, "experts/%s/odd_picks/t%d", f->name, tokens))
                odd_picks(t, f, tokens, 32);
            if (common) index_cases(t, f, tokens, 32);
        }
        /* One token with rows of whole chunks, which CUDA has a kernel for. */
        if (begin(t, LARGE, "experts/%s/odd_picks/t1", f->name)) odd_picks(t, f, 1, 256);
        if (begin(t, LARGE, "experts/%s/dense/t1", f->name))
            check_experts(t, f, (problem){1, 512, 768, 3});
        if (common) index_cases(t, f, 1, 256);
        if (common) model_cases(t, f);
    }
    if (begin(t, SMALL, "experts/batch_of_0"))
        check_experts(t, FORMATS, (problem){0, 64, 16, 2, 1});
}
