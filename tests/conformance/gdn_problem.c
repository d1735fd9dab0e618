/* Gates are drawn so that a head's decay is anywhere from almost 0 to almost 1. */
#include "tests/conformance/gdn_problem.h"

#include <stdlib.h>

/* Returns the number of tokens. */
static int build_requests(trial *t, op_call *call, const gdn_problem *p) {
    op_tensor *tensors = call->tensors;
    int32_t *slots = shuffled(t, 1, p->batch * p->width);
    tensors[GDN_STATE_INDICES] = indices(t, SHAPE(p->batch, p->width), slots);
    free(slots);
    tensors[GDN_CU_SEQLENS] = blank(t, DCD_I32, SHAPE(p->batch + 1));
    tensors[GDN_NUM_ACCEPTED] = blank(t, DCD_I32, SHAPE(p->batch));
    int32_t *starts = tensors[GDN_CU_SEQLENS].data;
    starts[0] = p->unowned;
    for (int r = 0; r < p->batch; r++) {
        starts[r + 1] = starts[r] + p->width - (p->ragged ? r % (p->width + 1) : 0);
        set_value(tensors[GDN_NUM_ACCEPTED], r, (double)ref_between(&t->random, 1, p->width));
    }
    return starts[p->batch] + p->unowned;
}

static void build_decode(trial *t, op_call *call, const gdn_problem *p, int64_t tokens) {
    const int64_t heads = p->value_heads ? p->value_heads : 2;
    const int64_t key_heads = p->key_heads ? p->key_heads : 1;
    const bool usual = t->packing == DENSE;
    op_tensor *tensors = call->tensors;
    tensors[GDN_MIXED_QKV] =
        normal(t, DCD_BF16, SHAPE(tokens, (2 * key_heads + heads) * GDN_HEAD), 1);
    const op_tensor gates = normal(t, DCD_BF16, SHAPE(tokens, 2 * heads), 1.5);
    tensors[GDN_B] = slice(gates, 1, 0, heads);
    tensors[GDN_A] = slice(gates, 1, heads, heads);
    tensors[GDN_A_LOG] = uniform(t, DCD_F32, SHAPE(heads), -4, 1);
    tensors[GDN_DT_BIAS] = normal(t,
                                  usual          ? DCD_BF16
                                  : p->width % 2 ? DCD_F32
                                                 : DCD_F16,
                                  SHAPE(heads), 1);
    tensors[GDN_STATE] =
        blank(t, p->state, SHAPE(p->batch * p->width + 2, heads, GDN_HEAD, GDN_HEAD));
    tensors[GDN_OUTPUT_GATE] = normal(t, DCD_BF16, SHAPE(tokens, heads, GDN_HEAD), 1);
    tensors[GDN_NORM_WEIGHT] = uniform(t, usual ? DCD_BF16 : DCD_F32, SHAPE(GDN_HEAD), 0.5, 1.5);
}

static void build_conv(trial *t, op_call *call, const gdn_problem *p, int64_t tokens) {
    static const dcd_dtype types[] = {[DENSE] = DCD_BF16, [PADDED] = DCD_F32, [SKEWED] = DCD_F16};
    const int channels = p->channels ? p->channels : 200;
    const int rows = p->width + 2 + (t->packing != DENSE);
    op_tensor *tensors = call->tensors;
    tensors[CONV_X] = normal(t, DCD_BF16, SHAPE(tokens, channels), 1);
    tensors[CONV_WEIGHT] = normal(t, types[t->packing], SHAPE(channels, CONV_WIDTH), 0.7);
    if (p->width % 2)
        tensors[CONV_BIAS] = normal(t, types[(t->packing + p->batch) % 3], SHAPE(channels), 1);
    tensors[CONV_STATE] = blank(t, DCD_BF16, SHAPE(p->batch * p->width + 2, rows, channels));
}

int64_t source_position(const op_call *call, int request) {
    const int64_t first = request * ref_row_length(&call->tensors[GDN_STATE_INDICES]);
    if (call->op == OP_GDN_CONV) return first;
    return first + *index_at(call->tensors[GDN_NUM_ACCEPTED], request) - 1;
}

void fill_slot(trial *t, const op_call *call, int64_t slot) {
    const op_tensor state = slice(call->tensors[pool_of(call)], 0, slot, 1);
    ref_fill_normal(&t->random, &state, 0.5);
}

op_call build_gdn(trial *t, gdn_problem problem) {
    op_call call = new_call(problem.state ? OP_GDN_DECODE : OP_GDN_CONV);
    const int tokens = build_requests(t, &call, &problem);
    (problem.state ? build_decode : build_conv)(t, &call, &problem, tokens);
    const op_tensor inputs = call.tensors[problem.state ? GDN_MIXED_QKV : CONV_X];
    poison(slice(inputs, 0, 0, problem.unowned));
    poison(slice(inputs, 0, tokens - problem.unowned, problem.unowned));
    for (int r = 0; r < problem.batch; r++)
        fill_slot(t, &call, *index_at(call.tensors[GDN_STATE_INDICES], source_position(&call, r)));
    add_outputs(t, &call);
    return call;
}
