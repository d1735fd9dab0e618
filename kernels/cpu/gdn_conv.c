/* gdn_conv. An item is a block of one request's channels. It reads each token before it writes it,
 * so `out` may be `x`, and it moves the state as bf16 codes, so that no bit changes. */
#include "kernels/cpu/gdn_requests.h"
#include "proto/formats.h"

enum { BLOCK = 512, HISTORY = CONV_WIDTH - 1 };

typedef struct conv_job {
    const gdn_conv_args *args;
    const gdn_request *requests;
} conv_job;

static uint16_t *state_entry(const gdn_filter *filter, int32_t slot, int row, int64_t channel) {
    return (uint16_t *)(address(&filter->state, slot, row) + channel * filter->state.stride[2]);
}

static void convolve_block(const void *context, int64_t item) {
    const conv_job *job = context;
    const gdn_conv_args *args = job->args;
    const gdn_filter *filter = &args->filter;
    const int64_t blocks = divide_up(args->shape.channels, BLOCK);
    const gdn_request *request = &job->requests[item / blocks];
    if (request->tokens == 0) return;
    const int64_t first = item % blocks * BLOCK;
    const int channels = (int)MIN(BLOCK, args->shape.channels - first);

    float weights[BLOCK][CONV_WIDTH], bias[BLOCK] = {0};
    uint16_t window[CONV_WIDTH][BLOCK]; /* entry i of the sequence is in row i % CONV_WIDTH */
    if (present(&filter->bias))
        load_row(bias, address(&filter->bias, first, 0), filter->bias.dtype, channels);
    for (int c = 0; c < channels; c++) {
        load_row(weights[c], address(&filter->weight, first + c, 0), filter->weight.dtype,
                 CONV_WIDTH);
        for (int i = 0; i < HISTORY; i++)
            window[i][c] =
                *state_entry(filter, request->source, request->accepted - 1 + i, first + c);
    }
    for (int32_t t = 0; t < request->tokens; t++) {
        memcpy(window[(t + HISTORY) % CONV_WIDTH],
               address(&args->x, request->first_token + t, first), channels * sizeof(uint16_t));
        uint16_t *out = (uint16_t *)address(&args->out, request->first_token + t, first);
        for (int c = 0; c < channels; c++) {
            float sum = bias[c];
            for (int j = 0; j < CONV_WIDTH; j++)
                sum += weights[c][j] * bf16_to_float(window[(t + j) % CONV_WIDTH][c]);
            out[c] = float_to_bf16(silu(sum));
        }
        /* Each draft leaves the history after it, a row further on than the one before. */
        if (!args->requests.drafts && t < request->tokens - 1) continue;
        for (int i = 0; i < HISTORY; i++)
            for (int c = 0; c < channels; c++)
                *state_entry(filter, request->source, (args->requests.drafts ? t : 0) + i,
                             first + c) = window[(t + 1 + i) % CONV_WIDTH][c];
    }
}

void convolve_requests(const gdn_conv_args *args, const gdn_request *requests) {
    const int64_t tokens = divide_up(args->requests.tokens, args->requests.batch);
    parallel_for(args->requests.batch * divide_up(args->shape.channels, BLOCK),
                 grain_for((HISTORY + tokens) * BLOCK * 8), convolve_block,
                 &(conv_job){args, requests});
}

static void run_conv(const cpu_call *call) {
    const gdn_conv_args *args = &call->args.gdn_conv;
    read_gdn_requests(call, &args->requests, &args->out, 1,
                      args->shape.channels * sizeof(uint16_t));
    convolve_requests(args, call->workspace);
}

static dcd_code plan_conv(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)error;
    return cpu_plan(plan, run_conv, gdn_workspace_bytes(shape->gdn_conv.batch));
}

CPU_KERNEL(gdn_conv, plan_conv);
