/* mla_decode: first find each query's cache rows, checking every index, then attend over them. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>

enum { UNIT_HEADS = 16 };

/* The rows that a query sees: the first `count` of its request's, or of its own top-k list. */
typedef struct sight {
    int64_t request, count;
} sight;

typedef struct attention {
    walk *w;
    view q, q_scale, kv, kv_scale, qo_indptr, kv_indptr, kv_indices, kv_lens, table, topk, out, lse;
    int64_t tokens, heads, pages, page_size, row_length;
    float quantize_by; /* not 0 if q is quantised on the way in */
    bool fp8_limits;
    sight *sights;
} attention;

static void load_key(const attention *a, int64_t row, double key[MLA_KEY]) {
    const char *bytes = view_at(&a->kv, row / a->page_size, row % a->page_size, 0);
    if (a->row_length == MLA_MXFP4_BYTES) {
        double scales[MLA_MXFP4_SCALES];
        ref_get_row(DCD_E8M0, view_at(&a->kv_scale, row / a->page_size, row % a->page_size, 0),
                    MLA_MXFP4_SCALES, scales);
        ref_get_row(DCD_E2M1, bytes, MLA_KEY, key);
        for (int i = 0; i < MLA_KEY; i++) key[i] *= scales[i / 32];
    } else if (a->row_length == MLA_FP8_DS_BYTES) {
        double scales[4];
        ref_get_row(DCD_E4M3, bytes, MLA_VALUE, key);
        ref_get_row(DCD_F32, bytes + MLA_VALUE, 4, scales);
        ref_get_row(DCD_BF16, bytes + MLA_VALUE + 16, MLA_KEY - MLA_VALUE, key + MLA_VALUE);
        for (int i = 0; i < MLA_VALUE; i++) key[i] *= scales[i / 128];
    } else if (a->kv_scale.dtype) {
        const double scale = view_get(&a->kv_scale, 0, 0);
        ref_get_row(DCD_E4M3, bytes, MLA_KEY, key);
        for (int i = 0; i < MLA_KEY; i++) key[i] *= scale;
    } else {
        ref_get_row(a->kv.dtype, bytes, MLA_KEY, key);
    }
}

static void load_query(const attention *a, int64_t token, int64_t head, double query[MLA_KEY]) {
    const bool fp8 = dcd_dtype_size(a->q.dtype) == 1;
    ref_get_row(fp8 ? DCD_E4M3 : a->q.dtype, view_at(&a->q, token, head, 0), MLA_KEY, query);
    for (int i = 0; i < MLA_KEY; i++) {
        if (fp8) query[i] *= view_get(&a->q_scale, 0, 0);
        if (a->quantize_by != 0)
            query[i] = ref_round(DCD_E4M3, (float)query[i] / a->quantize_by) * a->quantize_by;
    }
}

static int64_t page_of(const attention *a, int64_t request, int64_t entry) {
    if (a->table.dtype) return view_index(&a->table, request, entry);
    entry += view_index(&a->kv_indptr, request, 0);
    return a->kv_indices.dtype ? view_index(&a->kv_indices, entry, 0) : entry;
}

/* Negative for none. */
static int64_t row_seen(const attention *a, int64_t token, int64_t i) {
    if (a->topk.dtype) return view_index(&a->topk, token, i);
    return page_of(a, a->sights[token].request, i / a->page_size) * a->page_size + i % a->page_size;
}

/* A softmax kept relative to the largest score so far. */
typedef struct head_sums {
    double query[MLA_KEY], values[MLA_VALUE], largest, weight;
} head_sums;

WIDE_LOOPS static void add_row(head_sums *head, const double *restrict key, const double *options) {
    const double cap = options[MLA_LOGIT_CAP];
    double score = options[MLA_SM_SCALE] * dot(head->query, key, MLA_KEY);
    if (cap > 0) score = cap * tanh(score / cap);
    if (score > head->largest) {
        const double shrink = exp(head->largest - score);
        for (int i = 0; i < MLA_VALUE; i++) head->values[i] *= shrink;
        head->weight *= shrink;
        head->largest = score;
    }
    const double weight = exp(score - head->largest);
    for (int i = 0; i < MLA_VALUE; i++) head->values[i] += weight * key[i];
    head->weight += weight;
}

static void emit_head(const attention *a, int64_t token, int64_t index, head_sums *head) {
    for (int i = 0; head->weight != 0 && i < MLA_VALUE; i++) head->values[i] /= head->weight;
    ref_row out = row_in(&a->out, view_at(&a->out, token, index, 0), MLA_VALUE, head->values);
    if (a->fp8_limits) out.limit = 4e-2;
    emit(a->w, out);
    if (!a->lse.dtype) return;

    const double value = head->largest + log(head->weight);
    ref_row lse = row_in(&a->lse, view_at(&a->lse, token, index, 0), 1, &value);
    lse.limit = a->fp8_limits ? 2e-2 : 2e-3;
    lse.absolute = true;
    emit(a->w, lse);
}

static int64_t units_of_a_query(const attention *a) {
    return (a->heads + UNIT_HEADS - 1) / UNIT_HEADS;
}

static void attend(const void *shared, int64_t unit) {
    const attention *a = shared;
    const int64_t token = unit / units_of_a_query(a);
    const int64_t first = unit % units_of_a_query(a) * UNIT_HEADS;
    const int64_t count = a->heads - first < UNIT_HEADS ? a->heads - first : UNIT_HEADS;
    head_sums *heads = allocate(count, sizeof *heads);
    for (int64_t h = 0; h < count; h++) {
        load_query(a, token, first + h, heads[h].query);
        heads[h].largest = -INFINITY;
    }
    for (int64_t i = 0; i < a->sights[token].count; i++) {
        const int64_t row = row_seen(a, token, i);
        if (row < 0) continue;
        double key[MLA_KEY];
        load_key(a, row, key);
        for (int64_t h = 0; h < count; h++) add_row(&heads[h], key, a->w->call->options);
    }
    for (int64_t h = 0; h < count; h++) emit_head(a, token, first + h, &heads[h]);
    free(heads);
}

/* The pages that a request's CSR range or table row holds; -1 for a bad range. */
static int64_t pages_named(const attention *a, int64_t request) {
    if (a->table.dtype) return a->table.shape[1];
    const int64_t entries = a->kv_indices.dtype ? a->kv_indices.shape[0] : a->pages;
    const int64_t begin = view_index(&a->kv_indptr, request, 0);
    const int64_t end = view_index(&a->kv_indptr, request + 1, 0);
    return begin < 0 || end < begin || end > entries ? -1 : end - begin;
}

static int64_t offender(const attention *a, int tensor) {
    blame(a->w, tensor);
    return -1;
}

/* The request's length in tokens, or -1 if it offends. */
static int64_t paged_length(const attention *a, int64_t request) {
    const int64_t pages = pages_named(a, request);
    if (pages < 0) return offender(a, MLA_KV_INDPTR);
    const int64_t room = pages * a->page_size;
    const int64_t length = a->kv_lens.dtype ? view_index(&a->kv_lens, request, 0) : room;
    if (length < 0 || length > room) return offender(a, MLA_KV_LENS);
    for (int64_t entry = 0; entry * a->page_size < length; entry++) {
        const int64_t page = page_of(a, request, entry);
        if (page < 0 || page >= a->pages)
            return offender(a, a->table.dtype ? MLA_BLOCK_TABLE : MLA_KV_INDICES);
    }
    return length;
}

static int64_t topk_length(const attention *a, int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; token++)
        for (int64_t i = 0; i < a->topk.shape[1]; i++)
            if (view_index(&a->topk, token, i) >= a->pages * a->page_size)
                return offender(a, MLA_TOPK_INDICES);
    return a->topk.shape[1];
}

static int64_t first_query(const attention *a, int64_t request) {
    return a->qo_indptr.dtype ? view_index(&a->qo_indptr, request, 0) : request;
}

static bool reuses_too_much(const attention *a, int64_t batch) {
    if (!a->kv_indptr.dtype) return false;
    int64_t named = 0;
    for (int64_t request = 0; request < batch; request++)
        if (first_query(a, request + 1) > first_query(a, request) && pages_named(a, request) > 0)
            named += pages_named(a, request);
    return named > MLA_MAX_REUSE * (a->kv_indices.dtype ? a->kv_indices.shape[0] : a->pages);
}

static void find_sights(const attention *a) {
    const int64_t batch = a->qo_indptr.dtype ? a->qo_indptr.shape[0] - 1 : a->tokens;
    if (a->qo_indptr.dtype && !is_partition(&a->qo_indptr, a->tokens, a->tokens)) {
        blame(a->w, MLA_QO_INDPTR);
        return;
    }
    if (reuses_too_much(a, batch)) {
        blame(a->w, MLA_KV_INDPTR);
        return;
    }
    const bool causal = a->w->call->options[MLA_CAUSAL] != 0 && !a->topk.dtype;
    for (int64_t request = 0; request < batch; request++) {
        const int64_t begin = first_query(a, request);
        const int64_t end = first_query(a, request + 1);
        if (begin == end) continue;
        const int64_t length =
            a->topk.dtype ? topk_length(a, begin, end) : paged_length(a, request);
        for (int64_t token = begin; token < end; token++) {
            const int64_t count = causal ? length - (end - 1 - token) : length;
            a->sights[token] = (sight){request, count > 0 ? count : 0};
        }
    }
}

void walk_mla_decode(walk *w) {
    const op_tensor *tensors = w->call->tensors;
    attention a = {
        .w = w,
        .q = view_of(w, MLA_Q, 3),
        .q_scale = view_of(w, MLA_Q_SCALE, 1),
        .kv = view_of(w, MLA_KV, tensors[MLA_KV].layout.ndim),
        .kv_scale = view_of(w, MLA_KV_SCALE, tensors[MLA_KV_SCALE].layout.ndim),
        .qo_indptr = view_of(w, MLA_QO_INDPTR, 1),
        .kv_indptr = view_of(w, MLA_KV_INDPTR, 1),
        .kv_indices = view_of(w, MLA_KV_INDICES, 1),
        .kv_lens = view_of(w, MLA_KV_LENS, 1),
        .table = view_of(w, MLA_BLOCK_TABLE, 2),
        .topk = view_of(w, MLA_TOPK_INDICES, 2),
        .out = view_of(w, MLA_OUT, 3),
        .lse = view_of(w, MLA_LSE, 2),
        .row_length = ref_row_length(&tensors[MLA_KV]),
    };
    a.tokens = a.q.shape[0];
    a.heads = a.q.shape[1];
    a.pages = a.kv.shape[0];
    a.page_size = a.kv.shape[1];

    if (a.qo_indptr.shape[0] == 1) return; /* a batch of 0 does nothing */

    const bool fp8_q = dcd_dtype_size(a.q.dtype) == 1;
    const bool fp8_cache = a.row_length == MLA_KEY && a.kv_scale.dtype;
    const int mode = fp8_cache && !fp8_q ? (int)w->call->options[MLA_Q_FP8] : Q_FP8_NEVER;
    a.fp8_limits = fp8_q || mode != Q_FP8_NEVER;
    if (mode == Q_FP8_ALWAYS) a.quantize_by = fp8_scale_of(&tensors[MLA_Q]);

    a.sights = allocate(a.tokens, sizeof *a.sights);
    find_sights(&a);
    double cost = 0;
    for (int64_t token = 0; token < a.tokens; token++)
        cost += (double)(a.sights[token].count + 4) * (double)(a.heads + 2) * (MLA_KEY + MLA_VALUE);
    for_units(a.tokens * units_of_a_query(&a), cost, attend, &a);
    free(a.sights);
}
