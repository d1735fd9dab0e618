/* The experts/ rows. All sets share one pool of experts, and each has the same picks moved along
 * it, so that every call reads as many distinct experts and none finds them in a cache. */
#include "tests/bench/samples.h"

enum { ROTATIONS = 64 };

static const fill_spec values = {FILL_BF16, -1, 1};

/* Returns the ids of ROTATIONS sets. */
static int32_t *draw_picks(workload *work, int *distinct) {
    const experts_sizes *sizes = &work->row->experts;
    const int count = sizes->tokens * sizes->picks;
    int32_t *ids = workload_alloc(work, (size_t)ROTATIONS * count, sizeof *ids);
    int *last_taker = workload_alloc(work, sizes->experts, sizeof *last_taker);
    int32_t *number = workload_alloc(work, sizes->experts, sizeof *number);
    uint64_t position = 0;
    *distinct = 0;
    for (int pick = 0; pick < count; pick++) {
        const int taker = 1 + pick / sizes->picks;
        uint32_t expert;
        do expert = random_bits(position++) % (uint32_t)sizes->experts;
        while (last_taker[expert] == taker);
        if (!last_taker[expert]) number[expert] = (*distinct)++;
        last_taker[expert] = taker;
        ids[pick] = number[expert];
    }
    const int32_t *order = shuffled(work, 0, sizes->experts);
    for (int set = ROTATIONS - 1; set >= 0; set--)
        for (int pick = 0; pick < count; pick++)
            ids[set * count + pick] = order[(ids[pick] + set * *distinct) % sizes->experts];
    return ids;
}

static void describe(workload *work) {
    const experts_sizes *sizes = &work->row->experts;
    const int tokens = sizes->tokens, hidden = sizes->hidden, width = sizes->width;
    int distinct;
    int32_t *ids = draw_picks(work, &distinct);
    work->op = OP_EXPERTS;
    work->flops = 6.0 * tokens * sizes->picks * hidden * width;
    add_matrices(work, (matrix_tensors){EXPERTS_W_UP, EXPERTS_W_UP_SCALE, EXPERTS_UP_ALPHA},
                 DCD_LAYOUT(sizes->w_dtype, sizes->experts, 2 * width, hidden), distinct, true);
    add_matrices(work, (matrix_tensors){EXPERTS_W_DOWN, EXPERTS_W_DOWN_SCALE, EXPERTS_DOWN_ALPHA},
                 DCD_LAYOUT(sizes->w_dtype, sizes->experts, hidden, width), distinct, true);
    add_tensor(work, EXPERTS_X, DCD_LAYOUT(DCD_BF16, tokens, hidden), values);
    add_indices(work, EXPERTS_IDS, DCD_LAYOUT(DCD_I32, tokens, sizes->picks), ids,
                (int64_t)ROTATIONS * tokens * sizes->picks);
    add_tensor(work, EXPERTS_WEIGHTS, DCD_LAYOUT(DCD_F32, tokens, sizes->picks),
               (fill_spec){FILL_F32, 0, 1});
    add_tensor(work, EXPERTS_OUT, DCD_LAYOUT(DCD_BF16, tokens, hidden),
               (fill_spec){FILL_POISON, 0, 0});
}

/* One token, with a pool of only its own experts. */
static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    const experts_sizes *sizes = &work->row->experts;
    const int64_t token = at_end ? sizes->tokens - 1 : 0;
    int32_t ids[EXPERTS_MAX_PICKS];
    for (int i = 0; i < sizes->picks; i++)
        ids[i] = index_at(work, EXPERTS_IDS, token * sizes->picks + i);
    for (int tensor = EXPERTS_W_UP; tensor <= EXPERTS_DOWN_ALPHA; tensor++)
        if (work->tensors[tensor].data)
            TRY(take_rows(work, call, tensor, ids, sizes->picks, error));
    TRY(take_range(work, call, EXPERTS_X, token, 1, error));
    TRY(take_range(work, call, EXPERTS_WEIGHTS, token, 1, error));
    return take_range(work, call, EXPERTS_OUT, token, 1, error);
}

const family experts_family = {describe, sample, NULL};
