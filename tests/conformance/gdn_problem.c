/* Gates are drawn so that a head's decay is anywhere from almost 0 to almost 1. */
#include "tests/conformance/gdn_problem.h"

#include <stdlib.h>

static int slot_count(const gdn_problem *p) { return p->batch * (p->lengths ? 1 : p->width) + 2; }

/* Returns the number of tokens. */
static int build_requests(trial *t, op_call *call, const gdn_problem *p) {
    op_tensor *tensors = call->tensors;
    int32_t *slots = shuffled(t, 1, slot_count(p) - 2);
    tensors[GDN_STATE_INDICES] =
        indices(t, p->lengths ? SHAPE(p->batch) : SHAPE(p->batch, p->width), slots);
    free(slots);
    tensors[GDN_CU_SEQLENS] = blank(t, DCD_I32, SHAPE(p->batch + 1));
    if (p->width) tensors[GDN_NUM_ACCEPTED] = blank(t, DCD_I32, SHAPE(p->batch));
    int32_t *starts = tensors[GDN_CU_SEQLENS].data;
    starts[0] = p->unowned;
    for (int r = 0; r < p->batch; r++) {
        const int count = p->width - (p->ragged ? r % (p->width + 1) : 0);
        starts[r + 1] = starts[r] + (p->lengths ? p->lengths[r] : count);
        if (p->width)
            set_value(tensors[GDN_NUM_ACCEPTED], r, (double)ref_between(&t->random, 1, p->width));
    }
    return starts[p->batch] + p->unowned;
}

/* Fills in the weight, the bias and the state, which follow each other. */
static void build_filter(trial *t, op_tensor *tensors, const gdn_problem *p, int64_t channels) {
    static const dcd_dtype types[] = {[DENSE] = DCD_BF16, [PADDED] = DCD_F32, [SKEWED] = DCD_F16};
    const int rows = (p->width ? p->width : 1) + 2 + (t->packing != DENSE && !p->lengths);
    tensors[0] = normal(t, types[t->packing], SHAPE(channels, CONV_WIDTH), 0.7);
    if (p->channels_first) tensors[0] = unsqueeze(tensors[0], 1);
    if (p->width % 2 || (p->lengths && p->batch % 2))
        tensors[1] = normal(t, types[(t->packing + p->batch) % 3], SHAPE(channels), 1);
    tensors[2] = blank(t, DCD_BF16,
                       p->channels_first ? SHAPE(slot_count(p), channels, rows)
                                         : SHAPE(slot_count(p), rows, channels));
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
    tensors[GDN_A_LOG] = uniform(t,
                                 usual          ? DCD_F32
                                 : p->batch % 2 ? DCD_F16
                                                : DCD_BF16,
                                 SHAPE(heads), -4, 1);
    tensors[GDN_DT_BIAS] = normal(t,
                                  usual          ? DCD_BF16
                                  : p->width % 2 ? DCD_F32
                                                 : DCD_F16,
                                  SHAPE(heads), 1);
    tensors[GDN_STATE] = blank(t, p->state, SHAPE(slot_count(p), heads, GDN_HEAD, GDN_HEAD));
    tensors[GDN_OUTPUT_GATE] = normal(t, DCD_BF16, SHAPE(tokens, heads, GDN_HEAD), 1);
    tensors[GDN_NORM_WEIGHT] = uniform(t,
                                       usual          ? DCD_BF16
                                       : p->batch % 2 ? DCD_F32
                                                      : DCD_F16,
                                       SHAPE(GDN_HEAD), 0.5, 1.5);
    if (p->logged)
        tensors[GDN_LOG] = blank(t, DCD_BF16, SHAPE(slot_count(p), heads, LOG_ROWS, GDN_HEAD));
    if (p->convolves)
        build_filter(t, &tensors[GDN_CONV_WEIGHT], p, ref_row_length(&tensors[GDN_MIXED_QKV]));
}

static void build_conv(trial *t, op_call *call, const gdn_problem *p, int64_t tokens) {
    const int channels = p->channels ? p->channels : 200;
    call->tensors[CONV_X] = normal(t, DCD_BF16, SHAPE(tokens, channels), 1);
    build_filter(t, &call->tensors[CONV_WEIGHT], p, channels);
}

int64_t source_position(const op_call *call, int request) {
    if (call->tensors[GDN_STATE_INDICES].layout.ndim == 1) return request;
    const int64_t first = request * ref_row_length(&call->tensors[GDN_STATE_INDICES]);
    if (call->op == OP_GDN_CONV) return first;
    return first + *index_at(call->tensors[GDN_NUM_ACCEPTED], request) - 1;
}

static void fill_normal(trial *t, op_tensor x, double deviation) {
    ref_fill_normal(&t->random, &x, deviation);
}

void fill_slot(trial *t, const op_call *call, int64_t slot) {
    fill_normal(t, slice(call->tensors[pool_of(call)], 0, slot, 1), 0.5);
    if (call->op == OP_GDN_DECODE && call->tensors[GDN_CONV_STATE].layout.dtype)
        fill_normal(t, slice(call->tensors[GDN_CONV_STATE], 0, slot, 1), 1);
}

void fill_log(trial *t, const op_call *call, int64_t slot, int kept, int drafts) {
    const op_tensor logs = slice(call->tensors[GDN_LOG], 0, slot, 1);
    const op_tensor notes = slice(logs, 2, LOG_NOTES, 1);
    poison(logs);
    if (kept + drafts > 0) {
        fill_normal(t, slice(logs, 2, LOG_K, kept + drafts), 1);
        fill_normal(t, slice(logs, 2, LOG_V, kept + drafts), 1);
        fill_normal(t, slice(notes, 3, LOG_A, kept + drafts), 1.5);
        fill_normal(t, slice(notes, 3, LOG_B, kept + drafts), 1.5);
    }
    for (int64_t head = 0; head < logs.layout.shape[1]; head++) {
        set_value(notes, head * GDN_HEAD + LOG_KEPT, kept);
        set_value(notes, head * GDN_HEAD + LOG_DRAFTS, drafts);
    }
}

/* With drafts, the accepted ones end the entries that count, and some have a rejected one after. */
static void start_log(trial *t, const op_call *call, int request, int64_t slot, int entries) {
    const op_tensor accepted = call->tensors[GDN_NUM_ACCEPTED];
    const int taken = accepted.layout.dtype ? *index_at(accepted, request) : LOG_TOKENS + 1;
    if (taken > entries)
        fill_log(t, call, slot, entries, 0);
    else
        fill_log(t, call, slot, entries - taken, taken + (entries < LOG_TOKENS && request % 2));
}

op_call build_gdn(trial *t, gdn_problem problem) {
    op_call call = new_call(problem.state ? OP_GDN_DECODE : OP_GDN_CONV);
    const int tokens = build_requests(t, &call, &problem);
    (problem.state ? build_decode : build_conv)(t, &call, &problem, tokens);
    const op_tensor inputs = call.tensors[problem.state ? GDN_MIXED_QKV : CONV_X];
    poison(slice(inputs, 0, 0, problem.unowned));
    poison(slice(inputs, 0, tokens - problem.unowned, problem.unowned));
    for (int r = 0; r < problem.batch; r++) {
        const int32_t slot = *index_at(call.tensors[GDN_STATE_INDICES], source_position(&call, r));
        fill_slot(t, &call, slot);
        if (problem.logged) start_log(t, &call, r, slot, problem.logged[r]);
    }
    add_outputs(t, &call);
    return call;
}
