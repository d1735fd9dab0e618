// What is done to all of a prompt's chunks at once, before and after run_prompts. Grid: (mixers,
// HV), so a block has one chunk of one head.
#ifndef DECODED_KERNELS_GPU_GDN_CHUNKS_CUH
#define DECODED_KERNELS_GPU_GDN_CHUNKS_CUH

#include "kernels/gpu/gdn/filter.cuh"
#include "kernels/gpu/gdn/mixers.cuh"
#include "kernels/gpu/gdn/pieces.cuh"

namespace gdn::prompts {

constexpr int SHORT = 7; // the most tokens of a request that is no prompt

// Where a prompt's mixers begin. No two prompts' overlap.
__host__ __device__ constexpr int first_mixers(int request, int first_token) {
    const int most_before = first_token / (SHORT + 1);
    return first_token / SIDE + (request < most_before ? request : most_before);
}

DEVICE Mixers &own_mixers(const Decode &call) {
    return call.mixers[size_t{gridDim.x} * blockIdx.y + blockIdx.x];
}

// One word, so that it is whole even if a bad cu_seqlens makes several threads find one.
struct alignas(8) Chunk {
    Span span;
    int slot; // where the tokens before it are: in the convolution's state, or else -1
};

// All threads call this. The count is 0 if no prompt has this chunk.
DEVICE Chunk find_chunk(const Batch &batch) {
    __shared__ Chunk found;
    bool finds = false;
#pragma unroll 1
    for (int r = threadIdx.x; r < batch.batch; r += CHUNK_THREADS) {
        const int first = load_index(batch.cu_seqlens, r),
                  end = load_index(batch.cu_seqlens, r + 1);
        const int slot = load_index(batch.state_indices, r, 0);
        if (!is_range(first, end, batch.tokens, MAX_TOKENS) || end - first <= SHORT) continue;
        const int start = first + (static_cast<int>(blockIdx.x) - first_mixers(r, first)) * SIDE;
        if (start < first || start >= end || slot < 0 || slot >= batch.slots) continue;
        found = {Span::of(start, min(end - start, SIDE)), start == first ? slot : -1};
        finds = true;
    }
    return __syncthreads_or(finds) ? found : Chunk{};
}

// Two neighbouring channels of q, k or v, for the first 192 threads.
struct Channels {
    static constexpr int THREADS = GDN_HEAD / 2;
    const int part = threadIdx.x / THREADS, column = threadIdx.x % THREADS * 2;
    Filter filters[2];

    DEVICE void load_filters(const Head &head) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            filters[i].load(head.call.filter, head.channel(part) + column + i);
    }

    DEVICE void convolve(const Head &head, Chunk chunk, Vectors (&vectors)[3]) {
        const Decode &call = head.call;
        const int channel = head.channel(part) + column, first = chunk.span.first();
        const auto input = [&](int t) {
            return load_once<uint32_t>(head.row(call.qkv, first + t) + channel);
        };
        const auto kept = [&](int row, int i) -> uint32_t {
            return state_word<uint16_t>(call.filter, chunk.slot, row, channel + i);
        };
        uint32_t history[HISTORY], inputs[SIDE];
#pragma unroll
        for (int t = 0; t < SIDE; t++) inputs[t] = input(min(t, chunk.span.count() - 1));
#pragma unroll
        for (int i = 0; i < HISTORY; i++)
            history[i] = chunk.slot < 0 ? input(i - HISTORY) : kept(i, 0) | kept(i, 1) << 16;
#pragma unroll
        for (Filter &filter : filters) filter.widen(call.filter);

        const int stored = head.owns(part) ? chunk.span.count() : 0;
        char *target = call.convolved.data + first * call.convolved.stride[0] + 2 * channel;
        const int64_t step = call.convolved.stride[0];
#pragma unroll
        for (int t = 0; t < SIDE; t++, target += step) {
            const uint32_t pair = convolve_pair(filters, history, inputs[t]);
            if (t < stored) *reinterpret_cast<uint32_t *>(target) = pair;
            reinterpret_cast<uint32_t &>(vectors[part][t][column]) =
                t < chunk.span.count() ? pair : 0;
        }
    }
};

static __global__ void __launch_bounds__(CHUNK_THREADS, 4)
    prepare_prompts(const __grid_constant__ Decode parameters) {
    __shared__ __attribute__((aligned(16))) Vectors vectors[3]; // q, k and v
    const Decode &call = hold_parameters(parameters);
    const Head head(call, blockIdx.y);
    Channels channels;
    const bool convolves = call.shape.convolves && channels.part < 3;
    start_next_grid();
    if (!call.early.state) wait_for_previous_grid();
    const Decay decay(head);
    if (convolves) channels.load_filters(head);
    const Chunk chunk = find_chunk(call.batch);
    const int first = chunk.span.first(), count = chunk.span.count();
    wait_for_previous_grid();
    if (threadIdx.x == 0) own_mixers(call).finished = {};
    if (count == 0) return;

    if (convolves) channels.convolve(head, chunk, vectors);
    if (!call.shape.convolves && own_token() < SIDE) {
        const uint16_t *qkv = head.row(call.qkv, first + own_token());
#pragma unroll
        for (int part = 0; part < 2; part++)
            own_piece(vectors[part][own_token()]) =
                own_token() < count ? load_piece(qkv + head.channel(part)) : uint4{};
    }
    float2 gates = {1, 0};
    if (threadIdx.x / WARP_SIZE == GATE_WARP && tile_lane() < count) {
        const uint16_t a = head.row(call.a, first + tile_lane())[head.value];
        const uint16_t b = head.row(call.b, first + tile_lane())[head.value];
        gates = {decay.of(call, a), sigmoid(bf16_to_float(b))};
    }
    work_out(vectors[0], vectors[1], gates, call.scale, own_mixers(call));
}

// Replaces o, which run_prompts has left in `out`, with its gated norm.
static __global__ void __launch_bounds__(SIDE *PIECES)
    finish_prompts(const __grid_constant__ Decode parameters) {
    __shared__ __attribute__((aligned(16))) float weights[GDN_HEAD];
    const Decode &call = hold_parameters(parameters);
    const Head head(call, blockIdx.y);
    start_next_grid();
    wait_for_previous_grid();
    const operand &weight = call.norm_weight;
    const RawFloat own_weight = RawFloat::load(weight.dtype, weight.data, threadIdx.x % GDN_HEAD);
    const Span span = {load_once<uint32_t>(&own_mixers(call).finished)};
    if (span.count() == 0) return;
    const int token = span.first() + min(own_token(), span.count() - 1);
    const uint4 o = load_piece(head.vector(call.out, token));
    const uint4 gates = load_piece(head.vector(call.gate, token));
    if (threadIdx.x < GDN_HEAD) weights[threadIdx.x] = own_weight.widen(weight.dtype);
    __syncthreads();
    const uint4 result = gated_norm(call, o, gates, weights);
    if (own_token() < span.count()) own_piece(head.vector(call.out, token)) = result;
}

} // namespace gdn::prompts

#endif
