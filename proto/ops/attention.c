#include "proto/ops/attention_check.h"

#include <math.h>

/* A pass over the cache serves this many heads and queries, when work is counted. */
enum { QUERY_ROWS_PER_PASS = 64 };

dcd_code check_pages(const op_call *call, int cache, dcd_error *error) {
    const int64_t pages = extent(call, cache, 0), page_size = extent(call, cache, 1);
    if (page_size < 1 || page_size > INT32_MAX || pages * page_size > INT32_MAX)
        REFUSE(cache, "a page size of 1 or more, and fewer than 2^31 rows in all");
    return DCD_OK;
}

int64_t batch_of(const op_call *call, int q, int qo_indptr) {
    return has(call, qo_indptr) ? extent(call, qo_indptr, 0) - 1 : extent(call, q, 0);
}

dcd_code check_requests(const op_call *call, int q, int qo_indptr, dcd_error *error) {
    if (extent(call, q, 0) > MAX_TOKENS) REFUSE(q, "at most %d queries", MAX_TOKENS);
    EXPECT(qo_indptr, ONLY(DCD_I32), "[B + 1]", ANY);
    const int64_t batch = batch_of(call, q, qo_indptr);
    if (batch < 0 || batch > MAX_BATCH)
        REFUSE(has(call, qo_indptr) ? qo_indptr : q, "a batch B of 0 to %d requests", MAX_BATCH);
    return DCD_OK;
}

dcd_code check_reach(const op_call *call, int index, int64_t entries, int cache, dcd_error *error) {
    if (entries * extent(call, cache, 1) > INT32_MAX)
        REFUSE(index, "pages that hold fewer than 2^31 tokens for one request");
    return DCD_OK;
}

/* Any one CSR request may have every entry. Its queries are limited to what the cap then allows, so
 * that a large batch of short requests need not be refused. */
static double most_csr_queries(const attention_shape *shape, double passes_allowed) {
    if (!shape->ragged) return 1;
    const double queries = floor(floor(passes_allowed) * QUERY_ROWS_PER_PASS / shape->heads);
    return fmin(shape->tokens, fmax(queries, MLA_LEAST_QUERY_LIMIT));
}

void count_attention(attention_args *args, double token_bytes, op_checked *checked) {
    const attention_shape *shape = &args->shape;
    const double batch = shape->batch, heads = shape->heads, tokens = shape->tokens;
    const double list = args->index_entries * token_bytes *
                        (shape->addressing == KV_TOPK ? 1 : args->cache.page_size);
    const double head_bytes = shape->key_columns * (double)dcd_dtype_size(shape->q_dtype) +
                              shape->value_columns * (args->gate.dtype ? 4 : 2);
    const double rest = tokens * heads * shape->kv_heads * head_bytes;
    double lists = tokens, passes = tokens * ceil(heads / QUERY_ROWS_PER_PASS);
    args->most_queries = shape->tokens;
    if (shape->addressing == KV_CSR) {
        const double reuse = fmin(batch, MLA_MAX_REUSE);
        args->most_queries =
            (int32_t)most_csr_queries(shape, (MAX_CALL_WORK - rest) / fmax(reuse * list, 1));
        lists = 1;
        passes = reuse * ceil(args->most_queries * heads / QUERY_ROWS_PER_PASS);
    } else if (shape->addressing == KV_TABLE) {
        lists = batch;
        passes = fmin(passes, batch + tokens * heads / QUERY_ROWS_PER_PASS);
    }
    checked->empty = shape->tokens == 0 || shape->batch == 0;
    checked->bytes = lists * list + rest;
    checked->work = passes * list + rest;
}
