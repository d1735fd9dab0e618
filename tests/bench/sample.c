/* The sample/ rows, at Qwen3.5's vocabulary. The logits are uniform, so a filter has far more of
 * them to look at than a trained model would give it. */
#include "tests/bench/samples.h"

#include <string.h>

enum { VOCABULARY = 248320 };

static void describe(workload *work) {
    const sample_sizes *sizes = &work->row->sample;
    const int batch = sizes->batch;
    const uint64_t logit_bytes = batch * sizeof(float[VOCABULARY]);
    int32_t *settings = workload_alloc(work, 1, sizeof sizes->settings);
    memcpy(settings, sizes->settings, sizeof sizes->settings);
    work->op = OP_SAMPLE;
    add_tensor(work, SAMPLE_LOGITS, DCD_LAYOUT(DCD_F32, batch, VOCABULARY),
               (fill_spec){FILL_F32, -8, 8});
    add_indices(work, SAMPLE_SLOTS, DCD_LAYOUT(DCD_I32, batch), multiples(work, 1, batch), batch);
    add_indices(work, SAMPLE_POSITIONS, DCD_LAYOUT(DCD_I32, batch), multiples(work, 1, 4096), 4096);
    add_indices(work, SAMPLE_SETTINGS, DCD_LAYOUT(DCD_F32, batch, SAMPLE_SETTING_COUNT), settings,
                SAMPLE_SETTING_COUNT);
    add_tensor(work, SAMPLE_SEEDS, DCD_LAYOUT(DCD_I32, batch, 2), (fill_spec){FILL_BYTES, 0, 255});
    add_pool(work, SAMPLE_COUNTS, DCD_LAYOUT(DCD_I32, batch, VOCABULARY),
             (fill_spec){FILL_BYTES, 0, 0}, sizes->settings[SAMPLE_PRESENCE] != 0 ? logit_bytes : 0,
             0);
    add_tensor(work, SAMPLE_TOKENS, DCD_LAYOUT(DCD_I32, batch), (fill_spec){FILL_POISON, 0, 0});
    if (sizes->settings[SAMPLE_FLAGS] != 0)
        add_tensor(work, SAMPLE_TOP_LOGPROBS, DCD_LAYOUT(DCD_F32, batch, SAMPLE_TOP_COUNT),
                   (fill_spec){FILL_POISON, 0, 0});
}

static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    for (int i = 0; i < op_table[OP_SAMPLE].tensor_count; i++)
        TRY(take_range(work, call, i, at_end ? work->row->sample.batch - 1 : 0, 1, error));
    call->tensors[SAMPLE_SLOTS].data = multiples(work, 1, 1);
    return DCD_OK;
}

const family sample_family = {describe, sample, NULL};
