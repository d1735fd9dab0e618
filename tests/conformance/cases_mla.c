/* mla_decode over its formats, addressings, shapes and options. Names go on with the cache format.
 */
#include "tests/conformance/mla_problem.h"

#include <stdlib.h>
#include <string.h>

/* Each query type and addressing, with few, some and many query rows. The page size and the head
 * count go round, so that every pair of features meets. */
static void combinations(trial *t, kv_format format, dcd_dtype q, int *turn) {
    static const int page_sizes[] = {64, 1, 16, 7, 128, 48, 256};
    const struct {
        const char *name;
        numbers heads, queries;
    } widths[] = {
        {"narrow", LIST(16, 8, 12, 1), {0}},
        {"speculative", LIST(16, 20, 4), LIST(2, 1, 3, 0, 4)},
        {"wide", LIST(64, 128, 72, 32), {0}},
    };
    for (mla_way way = 0; way < WAY_COUNT; way++, ++*turn)
        for (size_t w = 0; w < COUNT_OF(widths); w++) {
            const int heads = widths[w].heads.values[*turn % widths[w].heads.count];
            const int page_size = page_sizes[(*turn + 2 * w) % COUNT_OF(page_sizes)];
            const bool small = way <= TOPK && (way + q + w) % 3 == 0;
            if (!begin(t, small ? SMALL : LARGE, "mla_decode/%s/%s/q_%s/%s/h%d/page%d",
                       FORMAT_NAMES[format], widths[w].name, dcd_dtype_name(q), WAY_NAMES[way],
                       heads, page_size))
                continue;
            t->packing = (*turn + w) % 2 ? PADDED : DENSE;
            check_mla(t, (mla_problem){format, way, q, heads, page_size, LIST(70, 1, 193, 5, 0),
                                       .queries = widths[w].queries});
        }
}

static void page_sizes(trial *t, kv_format format) {
    static const int sizes[] = {1, 2, 3, 16, 32, 63, 64, 100, 1024};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (begin(t, LARGE, "mla_decode/%s/page_size/%d", FORMAT_NAMES[format], sizes[i]))
            check_mla(t, (mla_problem){format, i % 2 ? CSR : TABLE, .heads = i % 3 == 1 ? 64 : 16,
                                       .page_size = sizes[i], .lengths = LIST(300, 64, 129)});
}

/* One call with the most heads, of which each check takes the first few. */
static void every_head_count(trial *t, kv_format format, int step) {
    const op_call whole = build_mla(
        t, (mla_problem){format, .heads = MLA_MAX_HEADS, .page_size = 16, .lengths = LIST(66, 3)});
    for (int heads = 1; heads <= MLA_MAX_HEADS; heads += step) {
        op_call call = whole;
        call.tensors[MLA_Q] = slice(whole.tensors[MLA_Q], 1, 0, heads);
        call.tensors[MLA_OUT] = slice(whole.tensors[MLA_OUT], 1, 0, heads);
        call.tensors[MLA_LSE] = slice(whole.tensors[MLA_LSE], 1, 0, heads);
        note(t, "%d heads", heads);
        check(t, &call);
    }
}

static void speculation(trial *t, kv_format format) {
    static const int heads[] = {1, 12, 16, 128};
    const char *name = FORMAT_NAMES[format];
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        for (int causal = 0; causal < 2; causal++) {
            if (!begin(t, heads[i] == 12 ? SMALL : LARGE, "mla_decode/%s/1_to_8_queries/h%d/%s",
                       name, heads[i], causal ? "causal" : "unmasked"))
                continue;
            op_call call = build_mla(t, (mla_problem){format, causal ? CSR : TABLE,
                                                      .heads = heads[i], .page_size = 16,
                                                      .lengths = LIST(130, 2, 1, 65, 9, 3, 17, 68),
                                                      .queries = LIST(1, 2, 3, 4, 5, 6, 7, 8)});
            call.options[MLA_CAUSAL] = causal;
            check(t, &call);
        }
    for (mla_way way = TABLE; way <= TOPK; way++)
        if (begin(t, LARGE, "mla_decode/%s/unowned_queries/%s", name, WAY_NAMES[way]))
            check_mla(t, (mla_problem){format, way, .heads = way == CSR ? 64 : 16,
                                       .lengths = LIST(40, 9, 100, 7), .queries = LIST(0, 2, 1, 0),
                                       .unowned = 3});
}

/* Pieces of prompts beside single tokens. One request has more queries than rows. */
static void prompts(trial *t, kv_format format) {
    const char *name = FORMAT_NAMES[format];
    for (int heads = 1; heads <= 20; heads += 19)
        if (begin(t, heads == 1 || format == KV_BF16 ? SMALL : LARGE, "mla_decode/%s/prompt/h%d",
                  name, heads))
            check_mla(t, (mla_problem){format, heads == 1 ? CSR : TABLE, .heads = heads,
                                       .lengths = LIST(70, 80, 0, 3), .unowned = 2,
                                       .queries = LIST(1, heads == 1 ? 70 : 19, 0, 11)});
    if (begin(t, LARGE, "mla_decode/%s/prompt/topk", name))
        check_mla(t, (mla_problem){format, TOPK, .heads = 20, .lengths = LIST(70, 9),
                                   .queries = LIST(30, 1)});
    for (int heads = 3; heads <= 12; heads += 9) {
        if (!begin(t, LARGE, "mla_decode/%s/prompt/long/h%d", name, heads)) continue;
        op_call call = build_mla(t, (mla_problem){format, .heads = heads,
                                                  .lengths = LIST(600 / heads, 700, 500, 9),
                                                  .queries = LIST(600 / heads, 1, 40, 1)});
        check(t, &call);
        note(t, heads == 3 ? "batch_invariant" : "num_splits=2");
        call.options[heads == 3 ? MLA_BATCH_INVARIANT : MLA_NUM_SPLITS] = heads == 3 ? 1 : 2;
        check(t, &call);
    }
}

/* CUDA gives short calls with many query rows to several blocks of its narrow kernel. */
static void short_calls(trial *t, kv_format format) {
    static const int heads[] = {20, 128, 40};
    for (mla_way way = TABLE; way <= TOPK; way++)
        if (begin(t, LARGE, "mla_decode/%s/short/%s/h%d", FORMAT_NAMES[format], WAY_NAMES[way],
                  heads[way]))
            check_mla(t,
                      (mla_problem){format, way, .heads = heads[way], .lengths = LIST(300, 0, 70),
                                    .queries = LIST(1, 1, 4), .own_choice = true});
}

static void splits(trial *t, kv_format format, int heads) {
    static const int bounds[] = {0, 1, 2, 7, 1000};
    if (!begin(t, heads == 16 ? SMALL : LARGE, "mla_decode/%s/num_splits/h%d", FORMAT_NAMES[format],
               heads))
        return;
    op_call call =
        build_mla(t, (mla_problem){format, .heads = heads, .lengths = LIST(3, 700, 130)});
    for (size_t i = 0; i < COUNT_OF(bounds); i++) {
        note(t, "num_splits=%d", bounds[i]);
        call.options[MLA_NUM_SPLITS] = bounds[i];
        check(t, &call);
    }
}

static void options(trial *t, kv_format format, int heads) {
    const case_size size = heads == 16 ? SMALL : LARGE;
    const mla_problem problem = {format, .heads = heads, .lengths = LIST(200, 31),
                                 .queries = LIST(1, 2)};
    if (begin(t, size, "mla_decode/%s/logit_cap/h%d", FORMAT_NAMES[format], heads)) {
        op_call call = build_mla(t, problem);
        for (const double *cap = (const double[]){1.5, 50, -1, 0}; *cap != 0; cap++) {
            note(t, "logit_cap=%g", *cap);
            call.options[MLA_LOGIT_CAP] = *cap;
            check(t, &call);
        }
    }
    if (begin(t, LARGE, "mla_decode/%s/sm_scale/h%d", FORMAT_NAMES[format], heads)) {
        static const double scales[] = {0.1352, 1, 0, -0.05};
        op_call call = build_mla(t, problem);
        for (size_t i = 0; i < COUNT_OF(scales); i++) {
            note(t, "sm_scale=%g", scales[i]);
            call.options[MLA_SM_SCALE] = scales[i];
            check(t, &call);
        }
    }
    if (begin(t, size, "mla_decode/%s/no_lse_head_axis_bytes/h%d", FORMAT_NAMES[format], heads)) {
        op_call call = build_mla(t, problem);
        call.tensors[MLA_LSE] = (op_tensor){0};
        call.tensors[MLA_KV] = unsqueeze(call.tensors[MLA_KV], 2);
        const device_info *device = t->runner->device; /* gfx942 refuses fp8 as bytes */
        if (format == KV_MXFP4 ||
            (format > KV_F16 && device && strcmp(device->arch, "gfx942") != 0))
            call.tensors[MLA_KV].layout.dtype = DCD_U8;
        if (format == KV_MXFP4) call.tensors[MLA_KV_SCALE].layout.dtype = DCD_U8;
        check(t, &call);
    }
}

static void random_batch(trial *t, mla_problem problem, int batch, int longest) {
    int32_t *lengths = shuffled(t, 0, batch);
    for (int i = 0; i < batch; i++) lengths[i] = (int32_t)ref_between(&t->random, 0, longest);
    problem.lengths = (numbers){lengths, batch};
    check_mla(t, problem);
    free(lengths);
}

/* At these sizes CUDA takes its narrow blocks of 8 and 24 query rows, two for each SM, and one wide
 * or dense block for each request. */
static void own_choices(trial *t, kv_format format) {
    const char *name = FORMAT_NAMES[format];
    if (begin(t, LARGE, "mla_decode/%s/own_choice/1x1000", name))
        check_mla(t, (mla_problem){format, .heads = 20, .lengths = LIST(1000), .own_choice = true});
    for (int heads = 7; heads <= 23; heads += 16)
        if (begin(t, LARGE, "mla_decode/%s/own_choice/130x90/h%d", name, heads))
            random_batch(t, (mla_problem){format, .heads = heads, .own_choice = true}, 130, 90);
    if (begin(t, LARGE, "mla_decode/%s/own_choice/100x250/h47", name))
        random_batch(t, (mla_problem){format, .heads = 47, .own_choice = true}, 100, 250);
    if (begin(t, LARGE, "mla_decode/%s/own_choice/wide_table", name)) {
        int32_t lengths[300] = {2000};
        for (size_t i = 1; i < COUNT_OF(lengths); i++) lengths[i] = (int32_t)(i % 70);
        check_mla(t, (mla_problem){format, .heads = 11, .lengths = {lengths, COUNT_OF(lengths)},
                                   .own_choice = true});
    }
}

/* CUDA's kernels read 96 or 256 requests at a time, and must notice a last one with no rows. */
static void whole_window(trial *t, kv_format format, int window) {
    int32_t lengths[257];
    for (int batch = window; batch <= window + 1; batch++)
        for (int last = 0; last <= 150; last += 150) {
            note(t, "%d requests, the last of %d rows", batch, last);
            for (int i = 0; i < batch; i++) lengths[i] = i + 1 < batch ? 1 + i * 37 % 130 : last;
            check_mla(t, (mla_problem){format, .lengths = {lengths, batch}, .own_choice = true});
        }
}

static void large_shapes(trial *t, kv_format format) {
    const char *name = FORMAT_NAMES[format];
    own_choices(t, format);
    if (format == KV_BF16 && begin(t, LARGE, "mla_decode/%s/batch_invariant/many_splits", name)) {
        op_call call = build_mla(t, (mla_problem){format, .heads = 100, .lengths = LIST(6000, 5)});
        call.options[MLA_BATCH_INVARIANT] = 1;
        call.options[MLA_NUM_SPLITS] = 64;
        check(t, &call);
    }
    if (begin(t, LARGE, "mla_decode/%s/one_long_among_short", name))
        check_mla(t, (mla_problem){format, .lengths = LIST(5, 64, 0, 12000, 1, 300, 17)});
    if (begin(t, LARGE, "mla_decode/%s/batch/300", name))
        random_batch(t, (mla_problem){format, CSR, .heads = 8, .page_size = 16}, 300, 90);
    if (format != KV_FP8 && format != KV_BF16) return;
    const int window = format == KV_FP8 ? 96 : 256;
    if (begin(t, LARGE, "mla_decode/%s/batch/%d_and_one_more", name, window))
        whole_window(t, format, window);
    if (begin(t, LARGE, "mla_decode/%s/long/1x40000", name))
        check_mla(t, (mla_problem){format, .heads = 8, .lengths = LIST(40000)});
    if (begin(t, LARGE, "mla_decode/%s/long/h128", name))
        check_mla(t, (mla_problem){format, .heads = 128, .lengths = LIST(4500, 100)});
    if (begin(t, LARGE, "mla_decode/%s/long/topk_2048", name))
        check_mla(t, (mla_problem){format, TOPK, .heads = 64, .lengths = LIST(2043, 900)});
    if (begin(t, LARGE, "mla_decode/%s/batch/150/h64", name))
        random_batch(t, (mla_problem){format, .heads = 64, .page_size = 16}, 150, 80);
    if (begin(t, LARGE, "mla_decode/%s/batch/5000", name))
        random_batch(t, (mla_problem){format, .heads = 1, .page_size = 2, .queries = LIST(1, 0, 2)},
                     5000, 4);
}

SUITE(mla_decode) {
    static const dcd_dtype query_types[] = {DCD_BF16, DCD_F16, DCD_E4M3};
    int turn = 0;
    for (int i = 0; i < FORMAT_COUNT; i++) {
        const kv_format format = (KV_FP8 + i) % FORMAT_COUNT;
        for (size_t q = 0; q < COUNT_OF(query_types); q++)
            if (format > KV_F16 || query_types[q] == (format == KV_F16 ? DCD_F16 : DCD_BF16))
                combinations(t, format, query_types[q], &turn);
        page_sizes(t, format);
        if (begin(t, LARGE, "mla_decode/%s/head_counts", FORMAT_NAMES[format]))
            every_head_count(t, format, format == KV_FP8 ? 1 : 14);
        speculation(t, format);
        prompts(t, format);
        short_calls(t, format);
        for (int heads = 16; heads <= 64; heads *= 4) {
            splits(t, format, heads);
            options(t, format, heads);
        }
        large_shapes(t, format);
    }
}
