/* gdn_conv. An item is a block of one request's channels. It reads its whole sequence before it
 * writes, so `out` may be `x`, and it moves the state as bf16 codes, so that no bit changes. */
#include "kernels/cpu/gdn_requests.h"
#include "proto/formats.h"

enum { BLOCK = 512, HISTORY = CONV_WIDTH - 1 };

typedef uint16_t sequence[HISTORY + MAX_REQUEST_TOKENS][BLOCK];

/* Replaces row t of `seq` with the output of token t, which is the last to need that row. */
static void convolve(const gdn_conv_args *args, int64_t first_channel, int channels, int tokens,
                     sequence seq) {
    for (int c = 0; c < channels; c++) {
        float weight[CONV_WIDTH], bias = 0;
        load_row(weight, address(&args->weight, first_channel + c, 0), args->weight.dtype,
                 CONV_WIDTH);
        if (present(&args->bias))
            bias = load_value(address(&args->bias, first_channel + c, 0), args->bias.dtype);
        for (int t = 0; t < tokens; t++) {
            float sum = bias;
            for (int j = 0; j < CONV_WIDTH; j++) sum += weight[j] * bf16_to_float(seq[t + j][c]);
            seq[t][c] = float_to_bf16(silu(sum));
        }
    }
}

static void step_block(const void *context, int64_t item) {
    const cpu_call *call = context;
    const gdn_conv_args *args = &call->args.gdn_conv;
    const int64_t blocks = divide_up(args->shape.channels, BLOCK);
    const gdn_request *request = (gdn_request *)call->workspace + item / blocks;
    if (request->tokens == 0) return;
    const int64_t first_channel = item % blocks * BLOCK;
    const int channels = (int)MIN(BLOCK, args->shape.channels - first_channel);
    const size_t offset = first_channel * sizeof(uint16_t), bytes = channels * sizeof(uint16_t);
    const operand *state = &args->conv_state;

    sequence seq;
    for (int i = 0; i < HISTORY; i++)
        memcpy(seq[i], address(state, request->source, request->accepted - 1 + i) + offset, bytes);
    for (int t = 0; t < request->tokens; t++)
        memcpy(seq[HISTORY + t], address(&args->x, request->first_token + t, 0) + offset, bytes);

    for (int i = 1; i < HISTORY + request->tokens; i++)
        memcpy(address(state, request->source, i - 1) + offset, seq[i], bytes);
    convolve(args, first_channel, channels, request->tokens, seq);
    for (int t = 0; t < request->tokens; t++)
        memcpy(address(&args->out, request->first_token + t, 0) + offset, seq[t], bytes);
}

static void run_conv(const cpu_call *call) {
    const gdn_conv_args *args = &call->args.gdn_conv;
    const int32_t channels = args->shape.channels;
    read_gdn_requests(call, &args->requests, FIRST_SLOT_ONLY, &args->out, 1,
                      channels * sizeof(uint16_t));
    parallel_for(args->requests.batch * divide_up(channels, BLOCK), grain_for(sizeof(sequence)),
                 step_block, call);
}

static dcd_code plan_conv(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)error;
    return cpu_plan(plan, run_conv, gdn_workspace_bytes(shape->gdn_conv.batch));
}

CPU_KERNEL(gdn_conv, plan_conv);
