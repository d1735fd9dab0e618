/* The mla/ rows. Formats that engines keep in pages of 64 use a block table; the others have pages
 * of one token and CSR indices. Either way the pages lie in random order. */
#include "tests/bench/samples.h"

#include <sys/param.h>

enum { SHORTEST = 100, LONGEST = 4000 }; /* of a ragged batch's other requests */
enum { SAMPLED_HEADS = 2, SAMPLED_QUERIES = 4 };

static const struct cache_format {
    dcd_dtype dtype;
    int row, page_size;
    fill_spec fill;
} formats[] = {
    [KV_BF16] = {DCD_BF16, MLA_KEY, 64, {FILL_BF16, -2, 2}},
    [KV_FP8] = {DCD_E4M3, MLA_KEY, 1, {FILL_E4M3, 0, 0}},
    [KV_MXFP4] = {DCD_E2M1, MLA_MXFP4_BYTES, 1, {FILL_BYTES, 0, 255}},
    [KV_FP8_DS] = {DCD_U8, MLA_FP8_DS_BYTES, 64, {FILL_FP8_DS, 0, 0}},
};

static int page_size(const mla_sizes *sizes) {
    return sizes->mode == MLA_TOPK ? 1 : formats[sizes->format].page_size;
}

static int32_t length_of(const mla_sizes *sizes, int request) {
    if (!sizes->ragged || request == 0) return sizes->length;
    return SHORTEST + (int32_t)(random_bits(request) % (LONGEST - SHORTEST + 1));
}

/* The pages of the requests before this one. */
static int32_t first_page(const mla_sizes *sizes, int request) {
    int32_t tokens = 0;
    for (int r = 0; r < request; r++) tokens += length_of(sizes, r);
    return tokens / page_size(sizes);
}

static void add_addressing(workload *work, int32_t pages) {
    const mla_sizes *sizes = &work->row->mla;
    const int batch = sizes->batch;
    int32_t *order = shuffled(work, 0, pages);
    int32_t *values = workload_alloc(work, batch + 1, sizeof *values);
    if (sizes->mode == MLA_TOPK) {
        const int32_t rows = batch * sizes->length;
        add_indices(work, MLA_TOPK_INDICES, DCD_LAYOUT(DCD_I32, batch, sizes->length),
                    shuffled(work, 0, rows), rows);
    } else if (page_size(sizes) == 1) {
        for (int r = 0; r <= batch; r++) values[r] = first_page(sizes, r);
        add_indices(work, MLA_KV_INDPTR, DCD_LAYOUT(DCD_I32, batch + 1), values, batch + 1);
        add_indices(work, MLA_KV_INDICES, DCD_LAYOUT(DCD_I32, pages), order, pages);
    } else {
        values[0] = sizes->length;
        add_indices(work, MLA_KV_LENS, DCD_LAYOUT(DCD_I32, batch), values, 1);
        add_indices(work, MLA_BLOCK_TABLE, DCD_LAYOUT(DCD_I32, batch, pages / batch), order, pages);
    }
    if (sizes->queries > 1)
        add_indices(work, MLA_QO_INDPTR, DCD_LAYOUT(DCD_I32, batch + 1),
                    multiples(work, sizes->queries, batch), batch + 1);
}

/* The scales bring every format's values to a standard deviation near 1, and the scores' with it.
 */
static void describe(workload *work) {
    const mla_sizes *sizes = &work->row->mla;
    const struct cache_format *format = &formats[sizes->format];
    const int32_t pages = first_page(sizes, sizes->batch);
    const int tokens = sizes->batch * sizes->queries;
    work->op = OP_MLA_DECODE;
    work->flops = 2.0 * (MLA_KEY + MLA_VALUE) * sizes->heads *
                  causal_pairs(sizes->batch, sizes->queries, (double)pages * page_size(sizes));
    add_tensor(work, MLA_Q, DCD_LAYOUT(DCD_BF16, tokens, sizes->heads, MLA_KEY),
               (fill_spec){FILL_BF16, -2, 2});
    add_tensor(work, MLA_KV, DCD_LAYOUT(format->dtype, pages, page_size(sizes), format->row),
               format->fill);
    if (sizes->format == KV_FP8)
        add_tensor(work, MLA_KV_SCALE, DCD_LAYOUT(DCD_F32, 1),
                   (fill_spec){FILL_F32, 0.01F, 0.012F});
    if (sizes->format == KV_MXFP4)
        add_tensor(work, MLA_KV_SCALE,
                   DCD_LAYOUT(DCD_E8M0, pages, page_size(sizes), MLA_MXFP4_SCALES),
                   (fill_spec){FILL_BYTES, 123, 127});
    add_addressing(work, pages);
    add_tensor(work, MLA_OUT, DCD_LAYOUT(DCD_BF16, tokens, sizes->heads, MLA_VALUE),
               (fill_spec){FILL_POISON, 0, 0});
}

/* A few heads of a request's last queries. */
static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    const mla_sizes *sizes = &work->row->mla;
    const int request = at_end ? sizes->batch - 1 : 0;
    const int heads = MIN(sizes->heads, SAMPLED_HEADS);
    const int queries = MIN(sizes->queries, SAMPLED_QUERIES);
    const int first_head = at_end ? sizes->heads - heads : sizes->heads > heads;
    const int64_t first_query = (request + 1L) * sizes->queries - queries;
    const int index = sizes->mode == MLA_TOPK ? MLA_TOPK_INDICES
                      : page_size(sizes) == 1 ? MLA_KV_INDICES
                                              : MLA_BLOCK_TABLE;
    const int32_t *pages = work->tensors[index].indices + first_page(sizes, request);
    const int32_t count = length_of(sizes, request) / page_size(sizes);

    TRY(take_range(work, call, MLA_Q, first_query, queries, error));
    TRY(take_range(work, call, MLA_OUT, first_query, queries, error));
    narrow(&call->tensors[MLA_Q], 1, first_head, heads);
    narrow(&call->tensors[MLA_OUT], 1, first_head, heads);
    call->tensors[MLA_QO_INDPTR] = (op_tensor){multiples(work, queries, 1), DCD_LAYOUT(DCD_I32, 2)};
    call->tensors[MLA_KV_INDPTR] = (op_tensor){multiples(work, count, 1), DCD_LAYOUT(DCD_I32, 2)};
    TRY(take_rows(work, call, MLA_KV, pages, count, error));
    if (sizes->format == KV_MXFP4) return take_rows(work, call, MLA_KV_SCALE, pages, count, error);
    return take_all(work, call, MLA_KV_SCALE, error);
}

static void set_options(const bench_row *row, double *options) {
    options[MLA_BATCH_INVARIANT] = row->mla.mode == MLA_INVARIANT;
    options[MLA_SM_SCALE] = 1.0 / 24;
}

const family mla_family = {describe, sample, set_options};
