/* The gdn/ rows, at Qwen3-Next's sizes. A request has one slot for each token, in random order, and
 * starts from a random one of them. Slot 0 is padding. */
#include "tests/bench/samples.h"

enum { KEY_HEADS = 16, VALUE_HEADS = 32, SLOT = VALUE_HEADS * GDN_HEAD * GDN_HEAD };

static void add_requests(workload *work) {
    const int batch = work->row->gdn.batch;
    const int width = work->row->gdn.tokens;
    const int slots = batch * width;
    int32_t *accepted = workload_alloc(work, batch, sizeof *accepted);
    for (int r = 0; r < batch; r++) accepted[r] = 1 + (int32_t)(random_bits(r) % width);
    add_indices(work, GDN_STATE_INDICES, DCD_LAYOUT(DCD_I32, batch, width),
                shuffled(work, 1, slots), slots);
    add_indices(work, GDN_CU_SEQLENS, DCD_LAYOUT(DCD_I32, batch + 1), multiples(work, width, batch),
                batch + 1);
    add_indices(work, GDN_NUM_ACCEPTED, DCD_LAYOUT(DCD_I32, batch), accepted, batch);
}

void add_gdn_tensors(workload *work, int key_heads, int value_heads) {
    const int tokens = work->row->gdn.batch * work->row->gdn.tokens;
    const fill_spec values = {FILL_BF16, -2, 2};
    work->op = OP_GDN_DECODE;
    add_tensor(work, GDN_MIXED_QKV,
               DCD_LAYOUT(DCD_BF16, tokens, (int64_t)(2 * key_heads + value_heads) * GDN_HEAD),
               values);
    add_tensor(work, GDN_A, DCD_LAYOUT(DCD_BF16, tokens, value_heads), values);
    add_tensor(work, GDN_B, DCD_LAYOUT(DCD_BF16, tokens, value_heads), values);
    add_tensor(work, GDN_A_LOG, DCD_LAYOUT(DCD_F32, value_heads), (fill_spec){FILL_F32, -3, 0});
    add_tensor(work, GDN_DT_BIAS, DCD_LAYOUT(DCD_F32, value_heads), (fill_spec){FILL_F32, -1, 1});
    add_tensor(work, GDN_OUTPUT_GATE, DCD_LAYOUT(DCD_BF16, tokens, value_heads, GDN_HEAD), values);
    add_tensor(work, GDN_NORM_WEIGHT, DCD_LAYOUT(DCD_BF16, GDN_HEAD),
               (fill_spec){FILL_BF16, 0.5F, 1.5F});
    add_tensor(work, GDN_OUT, DCD_LAYOUT(DCD_BF16, tokens, value_heads, GDN_HEAD),
               (fill_spec){FILL_POISON, 0, 0});
}

static void describe(workload *work) {
    const gdn_sizes *sizes = &work->row->gdn;
    const int tokens = sizes->batch * sizes->tokens;
    const uint64_t slot_bytes = SLOT * dcd_dtype_size(sizes->state_dtype);
    add_requests(work);
    add_gdn_tensors(work, KEY_HEADS, VALUE_HEADS);
    add_pool(work, GDN_STATE,
             DCD_LAYOUT(sizes->state_dtype, tokens + 1, VALUE_HEADS, GDN_HEAD, GDN_HEAD),
             (fill_spec){sizes->state_dtype == DCD_F32 ? FILL_F32 : FILL_BF16, -1, 1},
             sizes->batch * slot_bytes, tokens * slot_bytes);
}

dcd_code take_gdn_request(workload *work, int64_t request, op_call *call, dcd_error *error) {
    static const int by_token[] = {GDN_MIXED_QKV, GDN_A, GDN_B, GDN_OUTPUT_GATE, GDN_OUT};
    static const int whole[] = {GDN_A_LOG, GDN_DT_BIAS, GDN_NORM_WEIGHT};
    const int width = work->row->gdn.tokens;
    call->options[GDN_FIRST_LIVE_SLOT] = 0;
    call->tensors[GDN_CU_SEQLENS] = (op_tensor){multiples(work, width, 1), DCD_LAYOUT(DCD_I32, 2)};
    TRY(take_range(work, call, GDN_NUM_ACCEPTED, request, 1, error));
    for (size_t i = 0; i < COUNT_OF(by_token); i++)
        TRY(take_range(work, call, by_token[i], request * width, width, error));
    for (size_t i = 0; i < COUNT_OF(whole); i++) TRY(take_all(work, call, whole[i], error));
    return DCD_OK;
}

/* All outputs and slots of one request. */
static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    const int width = work->row->gdn.tokens;
    const int64_t request = at_end ? work->row->gdn.batch - 1 : 0;
    const int32_t *slots = work->tensors[GDN_STATE_INDICES].indices + request * width;
    call->tensors[GDN_STATE_INDICES] =
        (op_tensor){multiples(work, 1, width), DCD_LAYOUT(DCD_I32, 1, width)};
    TRY(take_rows(work, call, GDN_STATE, slots, width, error));
    return take_gdn_request(work, request, call, error);
}

const family gdn_family = {describe, sample, NULL};
