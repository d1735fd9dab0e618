/* gdn_decode. An item is one value head of one request. It reads the head's whole state before it
 * stores any, since the source is usually a destination too, and carries it in f32. */
#include "kernels/cpu/gdn_requests.h"
#include "proto/formats.h"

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

static void load_token(const gdn_decode_args *args, int64_t token, int64_t head, token_inputs *in) {
    const int64_t key_heads = args->shape.key_heads;
    const int64_t key_head = head / (args->shape.value_heads / key_heads);
    const char *mixed = address(&args->mixed_qkv, token, 0);
    load_row(in->q, mixed + key_head * HEAD_BYTES, DCD_BF16, GDN_HEAD);
    load_row(in->k, mixed + (key_heads + key_head) * HEAD_BYTES, DCD_BF16, GDN_HEAD);
    load_row(in->v, mixed + (2 * key_heads + head) * HEAD_BYTES, DCD_BF16, GDN_HEAD);
    normalise(in->q, args->scale);
    normalise(in->k, 1);

    const float a = load_value(address(&args->a, token, head), DCD_BF16);
    const float a_log = load_value(address(&args->a_log, head, 0), args->a_log.dtype);
    const float dt_bias = load_value(address(&args->dt_bias, head, 0), args->dt_bias.dtype);
    in->decay = expf(-expf(a_log) * softplus(a + dt_bias));
    in->beta = sigmoid(load_value(address(&args->b, token, head), DCD_BF16));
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

static void step_head(const void *context, int64_t item) {
    const cpu_call *call = context;
    const gdn_decode_args *args = &call->args.gdn_decode;
    const gdn_request *request = (gdn_request *)call->workspace + item / args->shape.value_heads;
    const int64_t head = item % args->shape.value_heads;
    const dcd_dtype dtype = args->shape.state_dtype;
    if (request->tokens == 0) return;

    alignas(64) float state[GDN_HEAD][GDN_HEAD];
    for (int row = 0; row < GDN_HEAD; row++)
        load_row(state[row], state_row(args, request->source, head, row), dtype, GDN_HEAD);

    for (int t = 0; t < request->tokens; t++) {
        token_inputs in;
        float o[GDN_HEAD];
        load_token(args, request->first_token + t, head, &in);
        apply_delta_rule(state, &in, o);
        store_gated_norm(args, request->first_token + t, head, o);

        const int32_t slot = request->destinations[t];
        for (int row = 0; slot != NO_SLOT && row < GDN_HEAD; row++)
            store_row(state_row(args, slot, head, row), state[row], dtype, GDN_HEAD);
    }
}

static void run_decode(const cpu_call *call) {
    const gdn_decode_args *args = &call->args.gdn_decode;
    const int heads = args->shape.value_heads;
    read_gdn_requests(call, &args->requests, SLOT_FOR_EACH_TOKEN, &args->out, heads, HEAD_BYTES);
    parallel_for((int64_t)args->requests.batch * heads,
                 grain_for(sizeof(float[GDN_HEAD][GDN_HEAD])), step_head, call);
}

static dcd_code plan_decode(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)error;
    return cpu_plan(plan, run_decode, gdn_workspace_bytes(shape->gdn_decode.batch));
}

CPU_KERNEL(gdn_decode, plan_decode);
