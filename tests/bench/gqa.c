/* The gqa/ rows, with an output gate, and pages of 64 tokens in random order. */
#include "tests/bench/samples.h"

#include <sys/param.h>

enum { PAGE = 64, SAMPLED_QUERIES = 2 };

static void describe(workload *work) {
    const gqa_sizes *sizes = &work->row->gqa;
    const int batch = sizes->batch, width = sizes->length / PAGE, pages = batch * width;
    const bool fp8 = sizes->format == KV_FP8;
    const fill_spec values = {FILL_BF16, -2, 2};
    const dcd_layout rows =
        DCD_LAYOUT(DCD_BF16, (int64_t)batch * sizes->queries, sizes->heads, sizes->columns);
    work->op = OP_GQA_DECODE;
    work->flops = 4.0 * sizes->heads * sizes->columns *
                  causal_pairs(batch, sizes->queries, (double)pages * PAGE);
    add_tensor(work, GQA_Q, rows, values);
    add_tensor(work, GQA_OUTPUT_GATE, rows, values);
    add_tensor(work, GQA_OUT, rows, (fill_spec){FILL_POISON, 0, 0});
    for (int i = 0; i < 2; i++) {
        add_tensor(
            work, GQA_K_CACHE + i,
            DCD_LAYOUT(fp8 ? DCD_E4M3 : DCD_BF16, pages, PAGE, sizes->kv_heads, sizes->columns),
            fp8 ? (fill_spec){FILL_E4M3, 0, 0} : values);
        if (fp8)
            add_tensor(work, GQA_K_SCALE + i, DCD_LAYOUT(DCD_F32, 1),
                       (fill_spec){FILL_F32, 0.01F, 0.012F});
    }
    add_indices(work, GQA_BLOCK_TABLE, DCD_LAYOUT(DCD_I32, batch, width), shuffled(work, 0, pages),
                pages);
    add_indices(work, GQA_KV_LENS, DCD_LAYOUT(DCD_I32, batch),
                multiples(work, sizes->length, 1) + 1, 1);
    add_indices(work, GQA_QO_INDPTR, DCD_LAYOUT(DCD_I32, batch + 1),
                multiples(work, sizes->queries, batch), batch + 1);
}

/* The first request's first queries or the last one's last, for one KV head. */
static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    static const int by_query[] = {GQA_Q, GQA_OUTPUT_GATE, GQA_OUT};
    const gqa_sizes *sizes = &work->row->gqa;
    const int queries = MIN(sizes->queries, SAMPLED_QUERIES), width = sizes->length / PAGE;
    const int64_t group = sizes->heads / sizes->kv_heads,
                  kv_head = at_end ? sizes->kv_heads - 1 : 0;
    const int64_t request = at_end ? sizes->batch - 1 : 0;
    const int later = at_end ? 0 : sizes->queries - queries;
    const int32_t *pages = work->tensors[GQA_BLOCK_TABLE].indices + request * width;
    for (size_t i = 0; i < COUNT_OF(by_query); i++) {
        TRY(take_range(work, call, by_query[i], (request + 1) * sizes->queries - later - queries,
                       queries, error));
        narrow(&call->tensors[by_query[i]], 1, kv_head * group, group);
    }
    for (int i = 0; i < 2; i++) {
        TRY(take_rows(work, call, GQA_K_CACHE + i, pages, width, error));
        narrow(&call->tensors[GQA_K_CACHE + i], 2, kv_head, 1);
        TRY(take_all(work, call, GQA_K_SCALE + i, error));
    }
    op_tensor *tensors = call->tensors;
    tensors[GQA_BLOCK_TABLE] =
        (op_tensor){multiples(work, 1, width), DCD_LAYOUT(DCD_I32, 1, width)};
    tensors[GQA_KV_LENS] =
        (op_tensor){multiples(work, sizes->length - later, 1) + 1, DCD_LAYOUT(DCD_I32, 1)};
    tensors[GQA_QO_INDPTR] = (op_tensor){multiples(work, queries, 1), DCD_LAYOUT(DCD_I32, 2)};
    return DCD_OK;
}

const family gqa_family = {describe, sample, NULL};
