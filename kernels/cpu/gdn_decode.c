/* gdn_decode. An item is one value head of one request. It reads the head's whole state before it
 * stores any, since the source is usually a destination too, and carries it in f32. */
#include "kernels/cpu/gdn_requests.h"
#include "kernels/gdn_log.h"

#include <stdalign.h>

enum { HEAD_BYTES = GDN_HEAD * sizeof(uint16_t) };

typedef struct token_inputs {
    float q[GDN_HEAD], k[GDN_HEAD], v[GDN_HEAD];
    float decay, beta;
} token_inputs;

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

static void normalise(float *head, float scale) {
    const float factor = scale / sqrtf(row_dot(head, head, GDN_HEAD) + 1e-6f);
    for (int i = 0; i < GDN_HEAD; i++) head[i] *= factor;
}

/* A token's inputs to one head, in the call's tensors or in a log, where there is no q. */
typedef struct token_codes {
    char *q, *k, *v, *a, *b;
} token_codes;

static token_codes in_call(const gdn_decode_args *args, int64_t token, int64_t head) {
    const int64_t key_heads = args->shape.key_heads;
    const int64_t key_head = head / (args->shape.value_heads / key_heads);
    char *mixed = address(&args->mixed_qkv, token, 0);
    return (token_codes){mixed + key_head * HEAD_BYTES, mixed + (key_heads + key_head) * HEAD_BYTES,
                         mixed + (2 * key_heads + head) * HEAD_BYTES,
                         address(&args->a, token, head), address(&args->b, token, head)};
}

static char *log_at(const gdn_decode_args *args, int32_t slot, int64_t head, int row, int column) {
    return address(&args->log, slot, head) + row * args->log.stride[2] + column * sizeof(uint16_t);
}

static token_codes in_log(const gdn_decode_args *args, int32_t slot, int64_t head, int entry) {
    return (token_codes){NULL, log_at(args, slot, head, LOG_K + entry, 0),
                         log_at(args, slot, head, LOG_V + entry, 0),
                         log_at(args, slot, head, LOG_NOTES, LOG_A + entry),
                         log_at(args, slot, head, LOG_NOTES, LOG_B + entry)};
}

static void load_token(const gdn_decode_args *args, token_codes codes, int64_t head,
                       token_inputs *in) {
    load_row(in->q, codes.q ? codes.q : codes.k, DCD_BF16, GDN_HEAD);
    load_row(in->k, codes.k, DCD_BF16, GDN_HEAD);
    load_row(in->v, codes.v, DCD_BF16, GDN_HEAD);
    normalise(in->q, args->scale);
    normalise(in->k, 1);

    const float a = load_value(codes.a, DCD_BF16);
    const float a_log = load_value(address(&args->a_log, head, 0), args->a_log.dtype);
    const float dt_bias = load_value(address(&args->dt_bias, head, 0), args->dt_bias.dtype);
    in->decay = expf(-expf(a_log) * softplus(a + dt_bias));
    in->beta = sigmoid(load_value(codes.b, DCD_BF16));
}

static void apply_delta_rule(float state[GDN_HEAD][GDN_HEAD], const token_inputs *in, float *o) {
    for (int row = 0; row < GDN_HEAD; row++) {
        const float recalled = in->decay * row_dot(state[row], in->k, GDN_HEAD);
        const float delta = in->beta * (in->v[row] - recalled);
        blend_rows(state[row], GDN_HEAD, in->decay, &delta, in->k, 1, GDN_HEAD);
        o[row] = bf16_to_float(float_to_bf16(row_dot(state[row], in->q, GDN_HEAD)));
    }
}

static void store_gated_norm(const gdn_decode_args *args, int64_t token, int64_t head, float *o) {
    float weight[GDN_HEAD], gate[GDN_HEAD];
    load_row(weight, args->norm_weight.data, args->norm_weight.dtype, GDN_HEAD);
    load_row(gate, address(&args->output_gate, token, head), DCD_BF16, GDN_HEAD);
    const float factor = 1 / sqrtf(row_dot(o, o, GDN_HEAD) / GDN_HEAD + args->norm_eps);
    for (int i = 0; i < GDN_HEAD; i++) {
        const float opened = args->shape.activation == GDN_SILU ? silu(gate[i]) : sigmoid(gate[i]);
        o[i] = o[i] * factor * weight[i] * opened;
    }
    store_row(address(&args->out, token, head), o, DCD_BF16, GDN_HEAD);
}

static char *state_row(const gdn_decode_args *args, int32_t slot, int64_t head, int row) {
    return address(&args->state, slot, head) + row * args->state.stride[2];
}

static void store_state(const gdn_decode_args *args, int32_t slot, int64_t head,
                        float state[GDN_HEAD][GDN_HEAD]) {
    for (int row = 0; slot != NO_SLOT && row < GDN_HEAD; row++)
        store_row(state_row(args, slot, head, row), state[row], args->state.dtype, GDN_HEAD);
}

/* The entries of the head's log that count, or -1 after reporting a fault. */
static int read_log(const cpu_call *call, int64_t number, int64_t head) {
    const gdn_decode_args *args = &call->args.gdn_decode;
    const gdn_request *request = (gdn_request *)call->workspace + number;
    if (!present(&args->log)) return 0;
    const uint32_t *counts = (uint32_t *)log_at(args, request->source, head, LOG_NOTES, LOG_KEPT);
    uint64_t fault = 0;
    const int entries = log_entries(__atomic_load_n(counts, __ATOMIC_RELAXED), (int32_t)number,
                                    request->source, request->accepted, &fault);
    if (fault) __atomic_store_n(call->fault, fault, __ATOMIC_RELAXED);
    return entries;
}

static void end_log(const gdn_decode_args *args, int32_t slot, int64_t head, int entries,
                    int added) {
    const uint32_t counts = log_counts(entries, added, args->requests.drafts);
    memcpy(log_at(args, slot, head, LOG_NOTES, LOG_KEPT), &counts, sizeof counts);
}

/* Puts `count` tokens of the call after the first `entries`. */
static void append_to_log(const gdn_decode_args *args, int32_t slot, int64_t head, int entries,
                          int32_t first, int count) {
    for (int t = 0; t < count; t++) {
        const token_codes from = in_call(args, first + t, head);
        const token_codes to = in_log(args, slot, head, entries + t);
        memcpy(to.k, from.k, HEAD_BYTES);
        memcpy(to.v, from.v, HEAD_BYTES);
        memcpy(to.a, from.a, sizeof(uint16_t));
        memcpy(to.b, from.b, sizeof(uint16_t));
    }
    end_log(args, slot, head, entries, count);
}

static void step_head(const void *context, int64_t item) {
    const cpu_call *call = context;
    const gdn_decode_args *args = &call->args.gdn_decode;
    const gdn_request *request = (gdn_request *)call->workspace + item / args->shape.value_heads;
    const int64_t head = item % args->shape.value_heads;
    if (request->tokens == 0) return;
    int entries = read_log(call, item / args->shape.value_heads, head);
    if (entries < 0) {
        for (int32_t t = 0; t < request->tokens; t++)
            memset(address(&args->out, request->first_token + t, head), 0, HEAD_BYTES);
        return;
    }

    alignas(64) float state[GDN_HEAD][GDN_HEAD];
    token_inputs in;
    float o[GDN_HEAD];
    for (int row = 0; row < GDN_HEAD; row++)
        load_row(state[row], state_row(args, request->source, head, row), args->state.dtype,
                 GDN_HEAD);
    for (int entry = 0; entry < entries; entry++) {
        load_token(args, in_log(args, request->source, head, entry), head, &in);
        apply_delta_rule(state, &in, o);
    }

    for (int32_t t = 0; t < request->tokens; t++) {
        if (args->shape.logs && t % LOG_TOKENS == 0) {
            const int count = MIN(request->tokens - t, LOG_TOKENS);
            if (entries + count > LOG_TOKENS) {
                store_state(args, request->source, head, state);
                entries = 0;
            }
            append_to_log(args, request->source, head, entries, request->first_token + t, count);
            entries += count;
        }
        load_token(args, in_call(args, request->first_token + t, head), head, &in);
        apply_delta_rule(state, &in, o);
        store_gated_norm(args, request->first_token + t, head, o);
        if (args->requests.slot_for_each) store_state(args, request->destinations[t], head, state);
    }
    if (args->shape.logs || args->requests.slot_for_each) return;
    store_state(args, request->source, head, state);
    if (present(&args->log)) end_log(args, request->source, head, 0, 0);
}

static void run_decode(const cpu_call *original) {
    cpu_call call = *original;
    gdn_decode_args *args = &call.args.gdn_decode;
    const int heads = args->shape.value_heads;
    read_gdn_requests(&call, &args->requests, &args->out, heads, HEAD_BYTES);
    if (args->shape.convolves) {
        const gdn_conv_args conv =
            gdn_conv_of(args, (char *)call.workspace + gdn_workspace_bytes(args->shape.batch));
        convolve_requests(&conv, call.workspace);
        args->mixed_qkv = conv.out;
    }
    const int64_t tokens = divide_up(args->requests.tokens, args->requests.batch);
    parallel_for((int64_t)args->requests.batch * heads,
                 grain_for(tokens * sizeof(float[GDN_HEAD][GDN_HEAD])), step_head, &call);
}

static dcd_code plan_decode(const device_info *device, const op_shape *all, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)error;
    const gdn_decode_shape *shape = &all->gdn_decode;
    const uint64_t convolved = shape->convolves ? shape->tokens * sizeof(uint16_t) : 0;
    return cpu_plan(plan, run_decode,
                    gdn_workspace_bytes(shape->batch) + convolved * gdn_channels(shape));
}

CPU_KERNEL(gdn_decode, plan_decode);
