/* Keys have a deviation of about 1 and queries of 2, so that a few rows carry most of a softmax and
 * one wrong row shows. */
#include "tests/conformance/mla_problem.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

enum { SPARE_PAGES = 3, FP8_DEVIATION = 120, Q_DEVIATION = 2 };

const char *const FORMAT_NAMES[FORMAT_COUNT] = {"bf16", "f16", "fp8", "mxfp4", "fp8_ds"};
const char *const WAY_NAMES[WAY_COUNT] = {"table", "csr", "topk", "csr_full_pages", "csr_range"};

static const dcd_dtype DTYPES[FORMAT_COUNT] = {DCD_BF16, DCD_F16, DCD_E4M3, DCD_E2M1, DCD_E4M3};
static const int ROWS[FORMAT_COUNT] = {MLA_KEY, MLA_KEY, MLA_KEY, MLA_MXFP4_BYTES,
                                       MLA_FP8_DS_BYTES};

int32_t far_page(kv_format format, int page_size, int index) {
    const int64_t page_bytes =
        (int64_t)page_size * ROWS[format] * (int64_t)dcd_dtype_size(DTYPES[format]);
    const int64_t mark = (int64_t)1 << (index < FAR_PAGES / 2 ? 31 : 32);
    /* The first of each four straddles the mark. */
    return (int32_t)(mark / page_bytes) + index % (FAR_PAGES / 2) * 300;
}

static op_tensor new_pages(trial *t, dcd_dtype dtype, dims shape, bool far) {
    return far ? sparse(t, dcd_dense(dtype, shape.ndim, shape.extents)) : blank(t, dtype, shape);
}

cache_tensors new_cache(trial *t, kv_format format, int64_t pages, int page_size, bool far) {
    if (far) pages = far_page(format, page_size, FAR_PAGES - 1) + 1;
    cache_tensors cache = {
        .kv = new_pages(t, DTYPES[format], SHAPE(pages, page_size, ROWS[format]), far)};
    if (format == KV_FP8) cache.scale = scalar(t, 1.0 / FP8_DEVIATION);
    if (format == KV_MXFP4) {
        const packing usual = t->packing;
        if (usual == PADDED) t->packing = SKEWED; /* scales need no alignment */
        cache.scale = new_pages(t, DCD_E8M0, SHAPE(pages, page_size, MLA_MXFP4_SCALES), far);
        t->packing = usual;
    }
    return cache;
}

static bool has_row_scales(cache_tensors cache) { return cache.scale.layout.ndim == 3; }

cache_tensors open_page(trial *t, cache_tensors cache, int64_t page) {
    cache.kv = open_entry(t, cache.kv, page);
    if (has_row_scales(cache)) cache.scale = open_entry(t, cache.scale, page);
    return cache;
}

op_tensor field(op_tensor bytes, int first, dcd_dtype dtype, int count) {
    op_tensor part = slice(bytes, 2, first, count);
    part.layout.dtype = dtype;
    for (int axis = 0; axis < 2; axis++)
        part.layout.strides[axis] /= (int64_t)dcd_dtype_size(dtype);
    return part;
}

void fill_cache(trial *t, kv_format format, cache_tensors cache) {
    if (format == KV_MXFP4) {
        ref_fill_bytes(&t->random, &cache.kv, 0, 255);
        ref_fill_bytes(&t->random, &cache.scale, 122, 127);
    } else if (format == KV_FP8_DS) {
        const op_tensor values = field(cache.kv, 0, DCD_E4M3, MLA_VALUE);
        const op_tensor scales = field(cache.kv, MLA_VALUE, DCD_F32, 4);
        const op_tensor rope = field(cache.kv, MLA_VALUE + 16, DCD_BF16, MLA_KEY - MLA_VALUE);
        ref_fill_normal(&t->random, &values, FP8_DEVIATION);
        ref_fill_uniform(&t->random, &scales, 0.1 / FP8_DEVIATION, 1.7 / FP8_DEVIATION);
        ref_fill_normal(&t->random, &rope, 1);
    } else {
        ref_fill_normal(&t->random, &cache.kv, format == KV_FP8 ? FP8_DEVIATION : 1);
    }
}

static void poison_from(cache_tensors cache, int64_t page, int64_t first_row) {
    const int64_t count = cache.kv.layout.shape[1] - first_row;
    poison(slice(slice(cache.kv, 0, page, 1), 1, first_row, count));
    if (has_row_scales(cache)) poison(slice(slice(cache.scale, 0, page, 1), 1, first_row, count));
}

typedef struct builder {
    trial *t;
    mla_problem p;
    op_call call;
    int batch, tokens, used_pages, longest;
    int32_t *pages; /* every request's in turn, and then the spare ones */
} builder;

static int pages_of(const builder *b, int request) {
    return howmany(b->p.lengths.values[request], b->p.page_size);
}

static int length_of(const builder *b, int request) {
    return b->p.way == CSR_FULL_PAGES ? pages_of(b, request) * b->p.page_size
                                      : b->p.lengths.values[request];
}

static int queries_of(const builder *b, int request) {
    return b->p.queries.count ? b->p.queries.values[request % b->p.queries.count] : 1;
}

static void build_cache(builder *b) {
    const mla_problem *p = &b->p;
    const int count = b->used_pages + SPARE_PAGES;
    const cache_tensors cache = new_cache(b->t, p->format, 1 + count, p->page_size, p->far);
    b->pages = shuffled(b->t, 1, count);
    for (int i = 0; p->way == CSR_RANGE && i < count; i++) b->pages[i] = 1 + i;
    if (p->far) {
        for (int i = 0; i < b->used_pages; i++) {
            b->pages[i] = far_page(p->format, p->page_size, i * 3 % FAR_PAGES);
            fill_cache(b->t, p->format, open_page(b->t, cache, b->pages[i]));
        }
    } else {
        fill_cache(b->t, p->format, cache);
        poison_from(cache, 0, 0);
        for (int i = b->used_pages; i < count; i++) poison_from(cache, b->pages[i], 0);
    }
    for (int request = 0, end = 0; request < b->batch; request++) {
        end += pages_of(b, request);
        const int tail = length_of(b, request) % p->page_size;
        if (tail) poison_from(cache, b->pages[end - 1], tail);
    }
    b->call.tensors[MLA_KV] = cache.kv;
    b->call.tensors[MLA_KV_SCALE] = cache.scale;
}

static void build_queries(builder *b) {
    op_tensor *tensors = b->call.tensors;
    const bool fp8 = b->p.q == DCD_E4M3;
    const op_tensor q = normal(b->t, b->p.q, SHAPE(b->tokens, b->p.heads, MLA_KEY),
                               fp8 ? FP8_DEVIATION : Q_DEVIATION);
    tensors[MLA_Q] = q;
    if (fp8) tensors[MLA_Q_SCALE] = scalar(b->t, (double)Q_DEVIATION / FP8_DEVIATION);
    if (!b->p.queries.count) return;

    poison(slice(q, 0, 0, b->p.unowned));
    poison(slice(q, 0, b->tokens - b->p.unowned, b->p.unowned));
    tensors[MLA_QO_INDPTR] = blank(b->t, DCD_I32, SHAPE(b->batch + 1));
    int32_t *starts = tensors[MLA_QO_INDPTR].data;
    starts[0] = b->p.unowned;
    for (int r = 0; r < b->batch; r++) starts[r + 1] = starts[r] + queries_of(b, r);
}

static void build_table(builder *b) {
    const int width = howmany(b->longest, b->p.page_size) + 1;
    const op_tensor table = blank(b->t, DCD_I32, SHAPE(b->batch, width));
    const int32_t *page = b->pages;
    for (int request = 0; request < b->batch; request++)
        for (int i = 0; i < pages_of(b, request); i++)
            *index_at(table, (int64_t)request * width + i) = *page++;
    b->call.tensors[MLA_BLOCK_TABLE] = table;
}

/* The ranges start at entry 1. */
static void build_csr(builder *b) {
    op_tensor *tensors = b->call.tensors;
    tensors[MLA_KV_INDPTR] = blank(b->t, DCD_I32, SHAPE(b->batch + 1));
    int32_t *starts = tensors[MLA_KV_INDPTR].data;
    starts[0] = 1;
    for (int r = 0; r < b->batch; r++) starts[r + 1] = starts[r] + pages_of(b, r);
    if (b->p.way == CSR_RANGE) return;
    tensors[MLA_KV_INDICES] = blank(b->t, DCD_I32, SHAPE(1 + b->used_pages));
    for (int i = 0; i < b->used_pages; i++) *index_at(tensors[MLA_KV_INDICES], 1 + i) = b->pages[i];
}

/* Each query draws as many of its request's rows as that has, and scatters them among -1. */
static void build_topk(builder *b) {
    const int k = b->longest + 5;
    const op_tensor lists = blank(b->t, DCD_I32, SHAPE(b->tokens, k));
    const int32_t *pages = b->pages;
    int64_t token = b->p.unowned;
    for (int request = 0; request < b->batch; pages += pages_of(b, request++))
        for (int query = 0; query < queries_of(b, request); query++, token++) {
            int32_t *places = shuffled(b->t, 0, k);
            for (int i = 0; i < length_of(b, request); i++) {
                const int row = (int)ref_between(&b->t->random, 0, length_of(b, request) - 1);
                *index_at(lists, token * k + places[i]) =
                    pages[row / b->p.page_size] * b->p.page_size + row % b->p.page_size;
            }
            free(places);
        }
    b->call.tensors[MLA_TOPK_INDICES] = lists;
}

op_call build_mla(trial *t, mla_problem problem) {
    if (!problem.q) problem.q = problem.format == KV_F16 ? DCD_F16 : DCD_BF16;
    if (!problem.heads) problem.heads = 16;
    if (!problem.page_size) problem.page_size = 64;
    builder b = {t, problem, new_call(OP_MLA_DECODE), .batch = problem.lengths.count,
                 .tokens = 2 * problem.unowned};
    for (int request = 0; request < b.batch; request++) {
        b.tokens += queries_of(&b, request);
        b.used_pages += pages_of(&b, request);
        b.longest = MAX(b.longest, length_of(&b, request));
    }
    b.call.options[MLA_SM_SCALE] = 1.0 / 24;
    /* No limit in effect, but small calls then reach the kernels that large ones would. */
    if (!problem.own_choice) b.call.options[MLA_NUM_SPLITS] = 1000;
    build_cache(&b);
    build_queries(&b);
    (problem.way == TABLE ? build_table : problem.way == TOPK ? build_topk : build_csr)(&b);
    if (problem.way != TOPK && problem.way != CSR_FULL_PAGES)
        b.call.tensors[MLA_KV_LENS] = indices(t, SHAPE(b.batch), problem.lengths.values);
    free(b.pages);
    add_outputs(t, &b.call);
    return b.call;
}

void check_mla(trial *t, mla_problem problem) {
    const op_call call = build_mla(t, problem);
    check(t, &call);
}
