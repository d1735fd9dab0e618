// gdn_conv. Grid: (channels, requests). A thread takes one or two neighbouring channels through all
// of a request's tokens, and loads all that it needs before it stores, so `out` may be `x`.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/gdn_math.cuh"
#include "kernels/gpu/gdn_requests.cuh"

namespace gdn_conv {

constexpr int THREADS = 256, HISTORY = CONV_WIDTH - 1;

struct Call {
    gdn::Batch batch;
    operand x, out, weight, bias, state;
    int channels;
};

// One channel's parameters.
struct Filter {
    RawFloat weight[CONV_WIDTH], bias;

    DEVICE void load(const Call &call, int64_t channel) {
        const char *row = call.weight.data + channel * call.weight.stride[0];
#pragma unroll
        for (int j = 0; j < CONV_WIDTH; j++) weight[j] = RawFloat::load(call.weight.dtype, row, j);
        bias = call.bias.dtype ? RawFloat::load(call.bias.dtype, call.bias.data, channel)
                               : RawFloat{0};
    }

    // `window` holds pairs of channels; this one is in the high halves or the low ones.
    DEVICE float apply(const Call &call, const uint32_t *window, bool high) const {
        float sum = bias.widen(call.bias.dtype);
#pragma unroll
        for (int j = 0; j < CONV_WIDTH; j++) {
            const float2 pair = unpack_pair<__nv_bfloat16>(window[j]);
            sum = fmaf(weight[j].widen(call.weight.dtype), high ? pair.y : pair.x, sum);
        }
        return gdn::activate(GDN_SILU, sum);
    }
};

// `Word` holds a thread's channels: uint16_t for one, uint32_t for two.
template <class Word>
static __global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ Call call) {
    constexpr int CHANNELS = sizeof(Word) / 2;
    const int index = blockIdx.y;
    const int64_t channel = (int64_t{blockIdx.x} * THREADS + threadIdx.x) * CHANNELS;
    const bool inside = channel < call.channels;
    const auto word_at = [&](char *base, int64_t offset) {
        return reinterpret_cast<Word *>(base + offset + 2 * channel);
    };
    const auto out_word = [&](int token) {
        return word_at(call.out.data, token * call.out.stride[0]);
    };

    const gdn::Entries entries = gdn::load_entries(call.batch, index);
    Filter filters[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) filters[c].load(call, inside ? channel + c : 0);
    const bool bad = __syncthreads_or(gdn::sees_bad_cu_seqlens(call.batch));
    const gdn::Request request = gdn::check_request<true>(call.batch, entries);
    if (!bad) gdn::report_offence(call.batch, index, request);
    if (!inside) return;
    gdn::for_each_idle_token(call.batch, index, entries, request, bad,
                             [&](int token) { *out_word(token) = 0; });
    if (bad || !request.live) return;

    char *slot = call.state.data + request.source * call.state.stride[0];
    const auto state_word = [&](int row) { return word_at(slot, row * call.state.stride[1]); };
    uint32_t sequence[HISTORY + MAX_REQUEST_TOKENS];
#pragma unroll
    for (int i = 0; i < HISTORY; i++) sequence[i] = *state_word(request.accepted - 1 + i);
#pragma unroll
    for (int t = 0; t < MAX_REQUEST_TOKENS; t++)
        if (t < request.count)
            sequence[HISTORY + t] = *word_at(call.x.data, (request.first + t) * call.x.stride[0]);

#pragma unroll
    for (int i = 1; i < HISTORY; i++) *state_word(i - 1) = sequence[i];
#pragma unroll
    for (int t = 0; t < MAX_REQUEST_TOKENS; t++) {
        if (t >= request.count) break;
        float result[2] = {};
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) result[c] = filters[c].apply(call, sequence + t, c == 1);
        *out_word(request.first + t) = pack_pair<__nv_bfloat16>(result[0], result[1]);
        *state_word(HISTORY - 1 + t) = sequence[HISTORY + t];
    }
}

static bool holds_pairs(const operand &tensor) {
    return (reinterpret_cast<intptr_t>(tensor.data) | tensor.stride[0]) % 4 == 0;
}

static dcd_code plan(const device_info *device, const op_shape *shape, op_plan *plan,
                     dcd_error *error) {
    TRY(prepare_kernel(convolve<uint16_t>, device, error));
    TRY(prepare_kernel(convolve<uint32_t>, device, error));
    return gdn::plan_batch(device, shape->gdn_conv.batch, plan, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const gdn_conv_args &args = all->gdn_conv;
    Call call = {{},
                 args.x,
                 args.out,
                 args.filter.weight,
                 args.filter.bias,
                 args.filter.state,
                 args.shape.channels};
    TRY(gdn::start_batch(args.requests, context, &call.batch, error));
    const bool pairs = call.channels % 2 == 0 && holds_pairs(call.x) && holds_pairs(call.out) &&
                       holds_pairs(call.state) && call.state.stride[1] % 4 == 0;
    const dim3 grid(divide_up<int64_t>(call.channels, pairs ? 2 * THREADS : THREADS),
                    args.shape.batch);
    return launch_kernel(pairs ? convolve<uint32_t> : convolve<uint16_t>, {grid, THREADS},
                         context->stream, error, call);
}

} // namespace gdn_conv

PORTABLE_KERNEL(gdn_conv, gdn_conv::plan, gdn_conv::launch);
