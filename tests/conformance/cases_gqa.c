/* gqa_decode. Pages are shuffled, and every row that no request owns is NaN. Queries are large
 * enough that a few rows carry most of a softmax, so that one wrong row shows. */
#include "tests/conformance/gqa_problem.h"

#include <stdlib.h>
#include <sys/param.h>

enum { LONG_CONTEXT = 1 << 16 };

typedef struct gqa_problem {
    gqa_sizes sizes;
    numbers lengths;
    numbers queries; /* of each request, repeated as needed; default: no qo_indptr */
    int unowned;     /* queries after the last request */
    bool gated;
    int room; /* tokens that the table could name at least; a back end may choose by that */
} gqa_problem;

static int add_queries(trial *t, const gqa_problem *p, op_call *call) {
    const int batch = p->lengths.count;
    if (!p->queries.count) return batch;
    call->tensors[GQA_QO_INDPTR] = blank(t, DCD_I32, SHAPE(batch + 1));
    int32_t *starts = call->tensors[GQA_QO_INDPTR].data;
    starts[0] = 0;
    for (int r = 0; r < batch; r++)
        starts[r + 1] = starts[r] + p->queries.values[r % p->queries.count];
    return starts[batch] + p->unowned;
}

static void add_pages(trial *t, const gqa_problem *p, op_call *call) {
    const int batch = p->lengths.count, size = p->sizes.page_size;
    int used = 0, width = MAX(1, p->room / size);
    for (int r = 0; r < batch; r++) {
        used += howmany(p->lengths.values[r], size);
        width = MAX(width, howmany(p->lengths.values[r], size) + 1);
    }
    add_gqa_caches(t, p->sizes, used + 2, call->tensors + GQA_K_CACHE);
    const op_tensor table = blank(t, DCD_I32, SHAPE(batch, width));
    int32_t *pages = shuffled(t, 1, used + 1), *page = pages;
    for (int r = 0; r < batch; r++)
        for (int at = 0; at < p->lengths.values[r]; at += size, page++) {
            *index_at(table, (int64_t)r * width + at / size) = *page;
            for (int cache = GQA_K_CACHE; cache <= GQA_V_CACHE; cache++) {
                const op_tensor rows = slice(slice(call->tensors[cache], 0, *page, 1), 1, 0,
                                             MIN(size, p->lengths.values[r] - at));
                ref_fill_normal(&t->random, &rows, p->sizes.fp8 ? GQA_FP8_DEVIATION : 1);
            }
        }
    free(pages);
    call->tensors[GQA_BLOCK_TABLE] = table;
    call->tensors[GQA_KV_LENS] = indices(t, SHAPE(batch), p->lengths.values);
}

/* As in Qwen3.5's projection, each head's gate follows its query. */
static op_call build(trial *t, gqa_problem p) {
    op_call call = new_call(OP_GQA_DECODE);
    const int tokens = add_queries(t, &p, &call), columns = p.sizes.columns;
    const op_tensor both = normal(t, DCD_BF16, SHAPE(tokens, p.sizes.heads, 2L * columns), 2);
    poison(slice(both, 0, tokens - p.unowned, p.unowned));
    call.tensors[GQA_Q] = slice(both, 2, 0, columns);
    if (p.gated) call.tensors[GQA_OUTPUT_GATE] = slice(both, 2, columns, columns);
    add_pages(t, &p, &call);
    add_outputs(t, &call);
    return call;
}

static void check_gqa(trial *t, gqa_problem p) {
    const op_call call = build(t, p);
    check(t, &call);
}

static void bad_indices(trial *t, gqa_sizes sizes, int prompt) {
    sizes.page_size = 16;
    const op_call call =
        build(t, (gqa_problem){sizes, LIST(300, 20, 9), LIST(1, prompt, 2), .gated = true});
    check_bad_value(t, &call, GQA_BLOCK_TABLE, 18, -1);
    check_bad_value(t, &call, GQA_BLOCK_TABLE, 21, 1 << 28);
    check_bad_value(t, &call, GQA_KV_LENS, 0, 20 * 16 + 1);
    check_bad_value(t, &call, GQA_KV_LENS, 2, -1);
    check_bad_value(t, &call, GQA_QO_INDPTR, 2, 0);
    check(t, &call);
}

/* Changed indices may reach any row, so none is NaN. */
static void changing_indices(trial *t, gqa_sizes sizes, int prompt) {
    sizes.page_size = 8;
    const op_call call =
        build(t, (gqa_problem){sizes, LIST(140, 30, 0, 16), LIST(1, prompt, 1, 2)});
    for (int cache = GQA_K_CACHE; cache <= GQA_V_CACHE; cache++)
        ref_fill_normal(&t->random, &call.tensors[cache], 1);
    check_arbitrary_indices(t, &call, 8);
    check_racing_indices(t, &call);
}

/* Scores far apart, and queries far outside what f16 holds. */
static void extreme_sizes(trial *t, gqa_sizes sizes, int prompt) {
    op_call call =
        build(t, (gqa_problem){sizes, LIST(200, 40), LIST(1, prompt), .room = LONG_CONTEXT});
    static const double cases[][2] = {{1e-20, 1e19}, {1e20, 1e-21}, {2, 1}, {2, 0}, {2, -0.1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        note(t, "q of %g, sm_scale=%g", cases[i][0], cases[i][1]);
        ref_fill_normal(&t->random, &call.tensors[GQA_Q], cases[i][0]);
        call.options[GQA_SM_SCALE] = cases[i][1];
        check(t, &call);
    }
}

static void far_pages(trial *t, gqa_sizes sizes) {
    op_call call = build(t, (gqa_problem){sizes, LIST(3L * sizes.page_size)});
    const op_tensor near = call.tensors[GQA_K_CACHE];
    const int64_t page_bytes = (int64_t)sizes.page_size * sizes.kv_heads * sizes.columns *
                               (int64_t)dcd_dtype_size(near.layout.dtype);
    const int64_t last = (1L << 32) / page_bytes + 5, pages[] = {last, 0, last / 2};
    const op_tensor far = sparse(
        t, DCD_LAYOUT(near.layout.dtype, last + 1, sizes.page_size, sizes.kv_heads, sizes.columns));
    for (int i = 0; i < 3; i++) {
        const op_tensor page = open_entry(t, far, pages[i]);
        ref_fill_normal(&t->random, &page, sizes.fp8 ? GQA_FP8_DEVIATION : 1);
        set_value(call.tensors[GQA_BLOCK_TABLE], i, (double)pages[i]);
    }
    call.tensors[GQA_K_CACHE] = call.tensors[GQA_V_CACHE] = far;
    check(t, &call);
}

/* A kernel plans while the one before it runs, and here that one changes an index tensor. */
static void late_indices(trial *t, gqa_sizes sizes, int prompt) {
    const op_call call = build(t, (gqa_problem){sizes, LIST(300, 70, 130), LIST(1, prompt, 1),
                                                .room = prompt > 2 ? LONG_CONTEXT : 0});
    const op_tensor out = call.tensors[GQA_OUT];
    const op_tensor wanted = blank(t, DCD_BF16, SHAPE(prompt + 2L, sizes.heads, sizes.columns));
    if (!check(t, &call)) return;
    copy_tensor(wanted, result_of(t, out));
    for (int tensor = GQA_BLOCK_TABLE; tensor <= GQA_KV_LENS; tensor++) {
        const op_tensor late = call.tensors[tensor];
        op_call step[] = {new_call(OP_COPY), call};
        step[0].tensors[COPY_DST] = late;
        step[0].tensors[COPY_SRC] =
            blank(t, DCD_I32, tensor == GQA_KV_LENS ? SHAPE(3) : SHAPE(3, late.layout.shape[1]));
        copy_tensor(step[0].tensors[COPY_SRC], late);
        for (int i = 0; i < element_count(late); i++) *index_at(late, i) = 0;
        note(t, "%s", op_table[call.op].tensors[tensor].name);
        if (run_calls(t, step, 2, true, DCD_OK))
            expect_same_bits(t, result_of(t, out), wanted, "out");
        copy_tensor(late, step[0].tensors[COPY_SRC]);
    }
}

static void many_requests(trial *t, gqa_sizes sizes) {
    enum { BATCH = 300 };
    int32_t lengths[BATCH];
    for (int i = 0; i < BATCH; i++) lengths[i] = (int32_t)ref_between(&t->random, 0, 70);
    sizes.page_size = 16;
    check_gqa(t, (gqa_problem){sizes, {lengths, BATCH}, LIST(1, 0, 2)});
    check_gqa(t, (gqa_problem){sizes, {lengths, BATCH / 2}, LIST(8, 0, 9), .gated = true});
}

/* CUDA's kernels read 128 requests at a time, and must notice a last one with no rows. */
static void whole_window(trial *t, gqa_sizes sizes) {
    enum { WINDOW = 128 };
    int32_t lengths[WINDOW + 1];
    sizes.page_size = 64;
    for (int batch = WINDOW; batch <= WINDOW + 1; batch++)
        for (int last = 0; last <= 120; last += 120) {
            note(t, "%d requests, the last of %d rows", batch, last);
            for (int i = 0; i < batch; i++) lengths[i] = i + 1 < batch ? 1 + i * 37 % 70 : last;
            const op_call call = build(t, (gqa_problem){sizes, {lengths, batch}});
            if (check(t, &call) && batch > WINDOW && last) check_racing_indices(t, &call);
        }
}

/* A few queries of each request, with a table as for short requests and as for long ones. */
static void drafts(trial *t, gqa_sizes sizes, int rows, int page_size) {
    const int queries = rows / (sizes.heads / sizes.kv_heads);
    sizes.page_size = page_size;
    for (int room = 0; room <= LONG_CONTEXT; room += LONG_CONTEXT) {
        note(t, "room for %d tokens", room);
        check_gqa(t, (gqa_problem){sizes, LIST(300, 3, 129), LIST(queries, queries, queries - 1),
                                   .gated = room > 0, .room = room});
    }
}

static void one_format(trial *t, gqa_sizes sizes) {
    const gqa_name name = name_gqa("gqa_decode", sizes);
    const case_size quick = sizes.fp8 == (sizes.columns == 128) ? SMALL : LARGE;
    if (begin(t, SMALL, "%s/one_query_each", name.text))
        check_gqa(t, (gqa_problem){sizes, LIST(70, 1, 193, 0, 64), .gated = sizes.fp8});
    if (begin(t, SMALL, "%s/prompt_beside_tokens", name.text)) {
        t->packing = PADDED;
        check_gqa(t, (gqa_problem){sizes, LIST(70, 75, 0, 2, 5), LIST(1, 37, 0, 4, 5), 3, true});
    }
    for (int rows = 32; rows <= 128; rows *= 2)
        for (int page_size = 24; page_size <= 64; page_size += 40)
            if (begin(t, rows < 128 && page_size == 64 ? quick : LARGE, "%s/drafts/%d_rows/page%d",
                      name.text, rows, page_size))
                drafts(t, sizes, rows, page_size);
    if (begin(t, quick, "%s/prompt", name.text)) {
        const int queries = 270 / (sizes.heads / sizes.kv_heads);
        check_gqa(t, (gqa_problem){sizes, LIST(queries + 9), LIST(queries), .gated = true});
    }
    if (begin(t, LARGE, "%s/long_prompt", name.text))
        check_gqa(t, (gqa_problem){sizes, LIST(300, 500, 900), LIST(300, 1, 70), .gated = true});
    if (begin(t, LARGE, "%s/one_long_among_short", name.text))
        check_gqa(t, (gqa_problem){sizes, LIST(5, 20000, 0, 300), .gated = true});
    for (int prompt = 2; prompt <= 20; prompt *= 10) {
        const case_size size = prompt == 2 ? quick : LARGE;
        if (begin(t, size, "%s/bad_index/q%d", name.text, prompt)) bad_indices(t, sizes, prompt);
        if (begin(t, sizes.columns == 64 ? size : LARGE, "%s/racing_indices/q%d", name.text,
                  prompt))
            changing_indices(t, sizes, prompt);
        if (begin(t, size, "%s/late_indices/q%d", name.text, prompt))
            late_indices(t, sizes, prompt);
        if (begin(t, LARGE, "%s/extremes/q%d", name.text, prompt)) extreme_sizes(t, sizes, prompt);
    }
    if (begin(t, LARGE, "%s/rows_beyond_2_32_bytes", name.text)) far_pages(t, sizes);
    if (begin(t, LARGE, "%s/batch/300", name.text)) many_requests(t, sizes);
    if (sizes.columns == 64 && begin(t, LARGE, "%s/batch/128_and_one_more", name.text))
        whole_window(t, sizes);
}

SUITE(gqa_decode) {
    for (int i = 0; i < GQA_FORMATS; i++) one_format(t, gqa_format(i));
    static const int groups[][2] = {{1, 1}, {8, 8}, {17, 1}, {40, 2}, {130, 1}, {256, 256}};
    static const int page_sizes[] = {1, 3, 16, 100, 1024, 7};
    for (int i = 0; i < (int)COUNT_OF(groups); i++) {
        gqa_sizes sizes = gqa_format(i % GQA_FORMATS / 2 + i % 2 * 3);
        sizes.heads = groups[i][0];
        sizes.kv_heads = groups[i][1];
        sizes.page_size = page_sizes[i];
        sizes.heads_first = i % 2;
        if (!begin(t, i < 3 ? SMALL : LARGE, "%s/page%d", name_gqa("gqa_decode", sizes).text,
                   sizes.page_size))
            continue;
        check_gqa(t, (gqa_problem){sizes, LIST(130, 9)});
        check_gqa(t, (gqa_problem){sizes, LIST(67, 9), LIST(1, 9), .gated = true});
    }
}
