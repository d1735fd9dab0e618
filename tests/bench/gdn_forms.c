/* The gdn/ rows with one slot a request: a log, the fused convolution, or both. Logs start empty,
 * and fill and wrap as the calls go on. */
#include "tests/bench/samples.h"

enum { KEY_HEADS = 16, VALUE_HEADS = 32, CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * GDN_HEAD };
enum { STEPS = 32 };

static const fill_spec VALUES = {FILL_BF16, -2, 2};

static void add_requests(workload *work) {
    const gdn_sizes *sizes = &work->row->gdn;
    const int batch = sizes->batch;
    add_indices(work, GDN_STATE_INDICES, DCD_LAYOUT(DCD_I32, batch), shuffled(work, 1, batch),
                batch);
    add_indices(work, GDN_CU_SEQLENS, DCD_LAYOUT(DCD_I32, batch + 1),
                multiples(work, sizes->tokens, batch), batch + 1);
    if (sizes->convolves || sizes->tokens == 1) return;
    int32_t *accepted = workload_alloc(work, batch, sizeof *accepted);
    for (int r = 0; r < batch; r++) accepted[r] = 1 + (int32_t)(random_bits(r) % sizes->tokens);
    add_indices(work, GDN_NUM_ACCEPTED, DCD_LAYOUT(DCD_I32, batch), accepted, batch);
}

/* With a log, the floor is that of a step that reads a half-full log and writes no state. */
static void add_pools(workload *work) {
    const gdn_sizes *sizes = &work->row->gdn;
    const int slots = sizes->batch + 1;
    const uint64_t heads = (uint64_t)sizes->batch * VALUE_HEADS;
    const uint64_t states = heads * sizeof(float[GDN_HEAD][GDN_HEAD]);
    const uint64_t entries = heads * sizeof(uint16_t[2][GDN_HEAD]);
    const uint64_t histories = sizes->batch * sizeof(uint16_t[CONV_WIDTH - 1][CHANNELS]);
    add_pool(work, GDN_STATE, DCD_LAYOUT(DCD_F32, slots, VALUE_HEADS, GDN_HEAD, GDN_HEAD),
             (fill_spec){FILL_F32, -1, 1}, states, sizes->logs ? 0 : states);
    if (sizes->logs)
        add_pool(work, GDN_LOG, DCD_LAYOUT(DCD_BF16, slots, VALUE_HEADS, LOG_ROWS, GDN_HEAD),
                 (fill_spec){FILL_BYTES, 0, 0}, entries * LOG_TOKENS / 2, entries * sizes->tokens);
    if (!sizes->convolves) return;
    add_tensor(work, GDN_CONV_WEIGHT, DCD_LAYOUT(DCD_BF16, CHANNELS, CONV_WIDTH), VALUES);
    add_pool(work, GDN_CONV_STATE, DCD_LAYOUT(DCD_BF16, slots, CONV_WIDTH - 1, CHANNELS), VALUES,
             histories, histories);
}

static void describe(workload *work) {
    const gdn_sizes *sizes = &work->row->gdn;
    add_requests(work);
    add_gdn_tensors(work, KEY_HEADS, VALUE_HEADS);
    add_pools(work);
    if (sizes->logs) {
        work->steps = STEPS;
    } else { /* as in a model's step, where only the projections are written before */
        work->constants =
            ~(1U << GDN_MIXED_QKV | 1U << GDN_A | 1U << GDN_B | 1U << GDN_OUTPUT_GATE);
    }
}

static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    static const int pools[] = {GDN_STATE, GDN_LOG, GDN_CONV_STATE};
    const int64_t request = at_end ? work->row->gdn.batch - 1 : 0;
    const int32_t slot = work->tensors[GDN_STATE_INDICES].indices[request];
    call->tensors[GDN_STATE_INDICES] = (op_tensor){multiples(work, 1, 1), DCD_LAYOUT(DCD_I32, 1)};
    for (size_t i = 0; i < COUNT_OF(pools); i++)
        TRY(take_range(work, call, pools[i], slot, 1, error));
    TRY(take_all(work, call, GDN_CONV_WEIGHT, error));
    return take_gdn_request(work, request, call, error);
}

const family gdn_forms_family = {describe, sample, NULL};
