/* gqa_decode, as a softmax in two passes, and gqa_append. */
#include "tests/reference/heads.h"

#include <math.h>
#include <stdlib.h>

typedef struct cache {
    view rows;
    dcd_dtype dtype;
    double scale;
} cache;

static cache cache_of(const walk *w, int rows, int scale) {
    const view factor = view_of(w, scale, 1);
    return (cache){view_of(w, rows, 4), factor.dtype ? DCD_E4M3 : DCD_BF16,
                   factor.dtype ? view_get(&factor, 0, 0) : 1};
}

static const char *row_of(const cache *c, int64_t slot, int64_t head) {
    return view_at(&c->rows, slot / c->rows.shape[1], slot % c->rows.shape[1], head);
}

typedef struct attention {
    const walk *w;
    view q, table, gate, out;
    cache keys, values;
    double sm_scale;
    int64_t *requests, *counts; /* of each query, and how many rows it sees */
} attention;

static void load_seen(const attention *a, const cache *c, int64_t token, int64_t i, int64_t head,
                      double *row) {
    const int64_t size = c->rows.shape[1];
    const int64_t page = view_index(&a->table, a->requests[token], i / size);
    ref_get_row(c->dtype, row_of(c, page * size + i % size, head), a->q.shape[2], row);
}

/* A unit is one query's heads that share a KV head. */
WIDE_LOOPS static void attend(const void *shared, int64_t unit) {
    const attention *a = shared;
    const int64_t kv_heads = a->keys.rows.shape[2], group = a->q.shape[1] / kv_heads;
    const int64_t token = unit / kv_heads, kv_head = unit % kv_heads;
    const int64_t columns = a->q.shape[2], count = a->counts[token];
    double *scores = allocate(group * count, sizeof *scores), row[GQA_MAX_COLUMNS];
    struct {
        double query[GQA_MAX_COLUMNS], sum[GQA_MAX_COLUMNS], largest, total;
    } *heads = allocate(group, sizeof *heads);
    for (int64_t h = 0; h < group; h++) {
        ref_get_row(DCD_BF16, view_at(&a->q, token, kv_head * group + h, 0), columns,
                    heads[h].query);
        heads[h].largest = -INFINITY;
    }
    for (int64_t i = 0; i < count; i++) {
        load_seen(a, &a->keys, token, i, kv_head, row);
        for (int64_t h = 0; h < group; h++) {
            scores[i * group + h] = a->sm_scale * a->keys.scale * dot(heads[h].query, row, columns);
            heads[h].largest = fmax(heads[h].largest, scores[i * group + h]);
        }
    }
    for (int64_t i = 0; i < count; i++) {
        load_seen(a, &a->values, token, i, kv_head, row);
        for (int64_t h = 0; h < group; h++) {
            const double weight = exp(scores[i * group + h] - heads[h].largest);
            heads[h].total += weight;
            for (int64_t c = 0; c < columns; c++) heads[h].sum[c] += weight * row[c];
        }
    }
    for (int64_t h = 0; h < group; h++) {
        const int64_t head = kv_head * group + h;
        for (int64_t c = 0; count > 0 && c < columns; c++) {
            heads[h].sum[c] *= a->values.scale / heads[h].total;
            if (a->gate.dtype)
                heads[h].sum[c] /=
                    1 + exp(-ref_get(DCD_BF16, view_at(&a->gate, token, head, 0), c));
        }
        emit(a->w, row_in(&a->out, view_at(&a->out, token, head, 0), columns, heads[h].sum));
    }
    free(heads);
    free(scores);
}

/* 0 for an offender. */
static int64_t length_of(walk *w, const attention *a, int64_t request) {
    const view lengths = view_of(w, GQA_KV_LENS, 1);
    const int64_t length = view_index(&lengths, request, 0), size = a->keys.rows.shape[1];
    if (length < 0 || length > a->table.shape[1] * size) return blame(w, GQA_KV_LENS), 0;
    for (int64_t entry = 0; entry * size < length; entry++) {
        const int64_t page = view_index(&a->table, request, entry);
        if (page < 0 || page >= a->keys.rows.shape[0]) return blame(w, GQA_BLOCK_TABLE), 0;
    }
    return length;
}

void walk_gqa_decode(walk *w) {
    const view starts = view_of(w, GQA_QO_INDPTR, 1);
    attention a = {
        .w = w,
        .q = view_of(w, GQA_Q, 3),
        .table = view_of(w, GQA_BLOCK_TABLE, 2),
        .gate = view_of(w, GQA_OUTPUT_GATE, 3),
        .out = view_of(w, GQA_OUT, 3),
        .keys = cache_of(w, GQA_K_CACHE, GQA_K_SCALE),
        .values = cache_of(w, GQA_V_CACHE, GQA_V_SCALE),
        .sm_scale = w->call->options[GQA_SM_SCALE],
    };
    const int64_t tokens = a.q.shape[0], batch = a.table.shape[0];
    if (batch == 0) return;
    if (isnan(a.sm_scale)) a.sm_scale = pow((double)a.q.shape[2], -0.5);
    a.requests = allocate(tokens, sizeof *a.requests);
    a.counts = allocate(tokens, sizeof *a.counts);
    const bool sound = !starts.dtype || is_partition(&starts, tokens, tokens);
    if (!sound) blame(w, GQA_QO_INDPTR);
    double cost = 0;
    for (int64_t request = 0; sound && request < batch; request++) {
        const int64_t first = starts.dtype ? view_index(&starts, request, 0) : request;
        const int64_t end = starts.dtype ? view_index(&starts, request + 1, 0) : request + 1;
        int64_t count = first < end ? length_of(w, &a, request) : 0;
        cost += (double)(count * (end - first) * a.q.shape[1] * a.q.shape[2]) * 4;
        for (int64_t token = end - 1; token >= first && count > 0; token--, count--) {
            a.requests[token] = request;
            a.counts[token] = count;
        }
    }
    for_units(tokens * a.keys.rows.shape[2], cost, attend, &a);
    free(a.requests);
    free(a.counts);
}

static void prepare_head(const walk *w, int tensor, int norm, int64_t token, int64_t head,
                         double *values) {
    const view x = view_of(w, tensor, 3);
    const double *options = w->call->options;
    ref_get_row(DCD_BF16, view_at(&x, token, head, 0), x.shape[2], values);
    if (tensor == GQA_APPEND_V) return;
    norm_values(w, norm, options[GQA_APPEND_NORM_OFFSET], options[GQA_APPEND_NORM_EPS], values);
    turn_values(w, GQA_APPEND_POSITIONS, GQA_APPEND_INTERLEAVED, token, values);
}

/* v is exact. k's limit allows for a value that fp32 rounds the other way. */
static void append_head(const walk *w, int tensor, const cache *c, int64_t token, int64_t slot,
                        int64_t head, bool known) {
    double values[GQA_MAX_COLUMNS];
    const int64_t columns = c->rows.shape[3];
    prepare_head(w, tensor, GQA_APPEND_K_NORM, token, head, values);
    ref_quantize(values, columns, (float)c->scale, c->dtype);
    const double limit = tensor == GQA_APPEND_V ? 0 : c->dtype == DCD_BF16 ? 5e-3 : 4e-2;
    emit(w, (ref_row){c->rows.tensor, row_of(c, slot, head) - c->rows.data, columns, c->dtype,
                      known ? values : NULL, limit, false});
}

void walk_gqa_append(walk *w) {
    const view out = view_of(w, GQA_APPEND_Q_OUT, 3), slots = view_of(w, GQA_APPEND_SLOTS, 1);
    const cache keys = cache_of(w, GQA_APPEND_K_CACHE, GQA_APPEND_K_SCALE);
    const cache values = cache_of(w, GQA_APPEND_V_CACHE, GQA_APPEND_V_SCALE);
    int32_t *writers = count_writers(w, &slots, &keys.rows);
    for (int64_t token = 0; token < out.shape[0]; token++) {
        for (int64_t head = 0; head < out.shape[1]; head++) {
            double query[GQA_MAX_COLUMNS];
            prepare_head(w, GQA_APPEND_Q, GQA_APPEND_Q_NORM, token, head, query);
            emit(w, row_in(&out, view_at(&out, token, head, 0), out.shape[2], query));
        }
        const int64_t slot = view_index(&slots, token, 0);
        if (slot < 0 || slot >= keys.rows.shape[0] * keys.rows.shape[1]) continue;
        for (int64_t head = 0; head < keys.rows.shape[2]; head++) {
            append_head(w, GQA_APPEND_K, &keys, token, slot, head, writers[slot] == 1);
            append_head(w, GQA_APPEND_V, &values, token, slot, head, writers[slot] == 1);
        }
    }
    free(writers);
}
