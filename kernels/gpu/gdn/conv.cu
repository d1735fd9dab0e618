// gdn_conv. Grid: (channels, requests). A thread takes one or two neighbouring channels through a
// run of tokens, and only that thread reads and writes those values, so `out` may be `x`.
//
// `convolve` gives a thread all of a request's runs. In a call with many more tokens than requests,
// it leaves the long ones to `convolve_prompts`, whose threads take their runs side by side.
#include "kernels/gpu/gdn/conv.cuh"
#include "kernels/gpu/gdn/filter.cuh"

#include <initializer_list>

namespace gdn {
namespace {

constexpr int THREADS = 256, RUN = 8;
constexpr int PROMPT_LANES = 32, PROMPT_RUNS = 16, PROMPT_THREADS = PROMPT_LANES * PROMPT_RUNS;

struct Call {
    int longest; // of the requests that `convolve` takes
    Early early;
    Batch batch;
    operand x, out;
    gdn_filter filter;
    int channels;
};

// `Word` holds a thread's channels: uint16_t for one, uint32_t for two.
template <class Word> struct Channels {
    static constexpr int COUNT = sizeof(Word) / 2;
    const Call &call;
    int64_t first;
    bool inside;
    Filter filters[COUNT];
    uint32_t history[HISTORY] = {};

    // Waits for the previous kernel, unless the indices and the state may be read early.
    DEVICE Channels(const Call &call_, int64_t word)
        : call(call_), first(word * COUNT), inside(first < call.channels) {
        start_next_grid();
        if (!call.early.weights) wait_for_previous_grid();
#pragma unroll
        for (int c = 0; c < COUNT; c++) filters[c].load(call.filter, inside ? first + c : 0);
        if (!call.early.state) wait_for_previous_grid();
    }

    DEVICE Word &at(const operand &tensor, int token) const {
        return *reinterpret_cast<Word *>(tensor.data + token * tensor.stride[0] + 2 * first);
    }
    DEVICE Word &kept(const Request &request, int row) const {
        return state_word<Word>(call.filter, request.source, row, first);
    }

    DEVICE void start(const Request &request) {
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            if (inside) history[i] = kept(request, request.accepted - 1 + i);
#pragma unroll
        for (Filter &filter : filters) filter.widen(call.filter);
    }

    DEVICE void load(const Request &request, int from, uint32_t (&run)[RUN]) const {
#pragma unroll
        for (int t = 0; t < RUN; t++)
            run[t] = inside && from + t < request.count ? at(call.x, request.first + from + t) : 0;
    }

    // Each draft leaves the history after it, a row further on than the one before.
    DEVICE void convolve(const Request &request, int from, const uint32_t (&run)[RUN]) {
        const bool drafts = call.batch.drafts;
#pragma unroll
        for (int t = 0; t < RUN; t++) {
            if (from + t >= request.count) break;
            float result[2] = {};
#pragma unroll
            for (int c = 0; c < COUNT; c++) result[c] = filters[c].apply(history, run[t], c == 1);
            at(call.out, request.first + from + t) = pack_pair<bf16>(result[0], result[1]);
            remember(history, run[t]);
            if (drafts && from + t > 0) kept(request, from + t + HISTORY - 1) = run[t];
            if (from + t != (drafts ? 0 : request.count - 1)) continue;
#pragma unroll
            for (int i = 0; i < HISTORY; i++) kept(request, i) = history[i];
        }
    }
};

template <class Word>
__global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ Call parameters) {
    const Call &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    Channels<Word> channels(call, int64_t{blockIdx.x} * THREADS + threadIdx.x);
    const Task &task = agree_on_task(call.batch, index);
    const Request request = task.request;
    const bool runs = request.live && request.count <= call.longest;
    if (runs) channels.start(request);
    wait_for_previous_grid();
    task.report_fault(call.batch);
    if (!channels.inside) return;
    for_each_idle_token(call.batch, index, task.entries, request, task.bad,
                        [&](int token) { channels.at(call.out, token) = 0; });
    if (!runs) return;

#pragma unroll 1
    for (int from = 0; from < request.count; from += RUN) {
        uint32_t run[RUN];
        channels.load(request, from, run);
        channels.convolve(request, from, run);
    }
}

// A run's last tokens go to the next run through a ring, which holds those of three rounds.
template <class Word>
__global__ void __launch_bounds__(PROMPT_THREADS, 2)
    convolve_prompts(const __grid_constant__ Call parameters) {
    constexpr int RING = 3 * PROMPT_RUNS, ROUND = PROMPT_RUNS * RUN;
    __shared__ uint32_t tails[RING][HISTORY][PROMPT_LANES];
    const Call &call = hold_parameters(parameters);
    const int lane = threadIdx.x % PROMPT_LANES;
    Channels<Word> channels(call, int64_t{blockIdx.x} * PROMPT_LANES + lane);
    wait_for_previous_grid();
    const Request request = agree_on_task(call.batch, gridDim.y - 1 - blockIdx.y).request;
    if (!request.live || request.count <= call.longest) return;

    int number = threadIdx.x / PROMPT_LANES;
    uint32_t next[RUN];
    channels.load(request, number * RUN, next);
    channels.start(request);
#pragma unroll 1
    for (int done = 0; done < request.count; done += ROUND, number += PROMPT_RUNS) {
        uint32_t run[RUN];
#pragma unroll
        for (int t = 0; t < RUN; t++) run[t] = next[t];
        channels.load(request, number * RUN + ROUND, next);
#pragma unroll
        for (int i = 0; i < HISTORY; i++) tails[number % RING][i][lane] = run[RUN - HISTORY + i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            if (number > 0) channels.history[i] = tails[(number - 1) % RING][i][lane];
        if (channels.inside) channels.convolve(request, number * RUN, run);
    }
}

bool holds_pairs(const operand &tensor) {
    return (reinterpret_cast<intptr_t>(tensor.data) | tensor.stride[0]) % 4 == 0;
}

template <class Word>
dcd_code launch_as(const Call &call, backend_stream *stream, dcd_error *error) {
    const int64_t words = call.channels / Channels<Word>::COUNT;
    const auto launch = [&](auto kernel, int64_t lanes, unsigned threads) {
        const dim3 grid(divide_up(words, lanes), call.batch.batch);
        return launch_kernel(kernel, {grid, threads, 0, 1, true}, stream, error, call);
    };
    TRY(launch(convolve<Word>, THREADS, THREADS));
    if (call.longest == MAX_TOKENS) return DCD_OK;
    return launch(convolve_prompts<Word>, PROMPT_LANES, PROMPT_THREADS);
}

dcd_code plan(const device_info *device, const op_shape *shape, op_plan *plan, dcd_error *error) {
    TRY(prepare_conv(device, error));
    return plan_batch(device, shape->gdn_conv.batch, plan, error);
}

dcd_code launch(const op_plan *, const op_args *all, const op_context *context, dcd_error *error) {
    const gdn_conv_args &args = all->gdn_conv;
    Batch batch;
    TRY(start_batch(args.requests, context, context->workspace, &batch, error));
    const Early early = {is_constant(context, CONV_WEIGHT, args.filter.weight) &&
                         is_constant(context, CONV_BIAS, args.filter.bias)};
    return launch_conv(args, batch, early, context->stream, error);
}

} // namespace

dcd_code prepare_conv(const device_info *device, dcd_error *error) {
    for (auto kernel : {convolve<uint16_t>, convolve<uint32_t>, convolve_prompts<uint16_t>,
                        convolve_prompts<uint32_t>})
        TRY(prepare_kernel(kernel, device, error));
    return DCD_OK;
}

dcd_code launch_conv(const gdn_conv_args &args, const Batch &batch, Early early,
                     backend_stream *stream, dcd_error *error) {
    constexpr int LONGEST = 4 * RUN;
    const bool prompts = !batch.drafts && batch.tokens > batch.batch && batch.tokens > LONGEST;
    const Call call = {prompts ? LONGEST : MAX_TOKENS,
                       early,
                       batch,
                       args.x,
                       args.out,
                       args.filter,
                       args.shape.channels};
    const operand &state = args.filter.state;
    const bool pairs = call.channels % 2 == 0 && holds_pairs(call.x) && holds_pairs(call.out) &&
                       holds_pairs(state) && state.stride[1] % 4 == 0 && state.stride[2] == 2;
    return (pairs ? launch_as<uint32_t> : launch_as<uint16_t>)(call, stream, error);
}

} // namespace gdn

PORTABLE_KERNEL(gdn_conv, gdn::plan, gdn::launch);
