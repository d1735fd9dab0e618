// gdn_decode for prompts, in chunks of 16 tokens on the matrix cores. mixers.cuh has the
// arithmetic, and chunks.cuh what comes before and after. Short requests, faults and idle tokens
// are left to decode_tokens, which has run before and has emptied the logs.
//
// A block takes a *band* of 32 rows of a head through its chunks in order, with one barrier a
// chunk:
//
//   warps 0 to 3   hold the state, 16 rows by 64 columns each. Before the barrier they multiply it
//                  by k and q. After it they add up the two halves, and update it.
//   warps 4, 5     turn the same sums into 16 rows of o.
//   warps 6, 7     copy the inputs, a few chunks ahead.
#ifndef DECODED_KERNELS_GPU_GDN_PROMPTS_CUH
#define DECODED_KERNELS_GPU_GDN_PROMPTS_CUH

#include "kernels/gpu/gdn/chunks.cuh"
#include "kernels/gpu/gdn/state_tiles.cuh"

namespace gdn::prompts {

constexpr int BAND = 2 * SIDE, BANDS = GDN_HEAD / BAND;
constexpr int STATE_WARPS = 4, FIRST_LOADER = 6, LOADERS = 2 * WARP_SIZE;

enum { K, Q };

struct alignas(16) Inputs {
    Vectors keys[2];
    uint16_t v[SIDE][BAND + 8];
    Mixers mixers;
};

struct Shared {
    Inputs inputs[CHUNKS_AHEAD + 1];
    Product products[2][BAND / SIDE][2]; // S k and S q; chunks take turns
};

// What a block's roles have in common. Each meets the others once at the start, and once a chunk.
struct Walk {
    const Head &head;
    const Request &request;
    Shared &shared;
    Mixers *mixers;
    int first_row; // of the band

    DEVICE int chunks() const { return divide_up(request.count, SIDE); }
    DEVICE Inputs &inputs(unsigned c) const { return shared.inputs[c % (CHUNKS_AHEAD + 1)]; }
    DEVICE auto &products(int c, int group) const { return shared.products[c & 1][group]; }
    DEVICE Factors<3> own_w(int c, int group) const {
        return surprise(inputs(c).mixers, products(c, group)[K],
                        load_transposed(inputs(c).v, group * SIDE));
    }

    template <bool F32> DEVICE void carry_state(int group, int half) const {
        StateTiles<F32> state = {first_row + group * SIDE, half};
        state.load(head, request.source);
        __syncthreads();
#pragma unroll 1
        for (int c = 0; c < chunks(); c++) {
            const Inputs &in = inputs(c);
            state.multiply(in.keys, products(c, group));
            __syncthreads();
            state.update(in.mixers, own_w(c, group), in.keys[K]);
        }
        state.store(head, request.source);
    }

    DEVICE void write_outputs(int group) const {
        const operand &out = head.call.out;
        uint16_t *first = head.vector(out, request.first) + first_row + group * SIDE;
        const int64_t step = out.stride[0] / 2;
        __syncthreads();
#pragma unroll 1
        for (int c = 0; c < chunks(); c++, first += SIDE * step) {
            const Inputs &in = inputs(c);
            const int count = min(request.count - c * SIDE, SIDE);
            __syncthreads();
            Tile o;
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                const float2 s_q = products(c, group)[Q].pair(p);
                const float2 of_sq = in.mixers.of_sq[pair_column(p) / 2];
                o.pair[p] = {of_sq.x * s_q.x, of_sq.y * s_q.y};
            }
            mix(o, own_w(c, group), in.mixers.to_output);
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                const uint32_t codes = pack_pair<bf16>(o.pair[p].x, o.pair[p].y);
                uint16_t *own = first + pair_column(p) * step + pair_row(p);
                if (pair_column(p) < count) own[0] = codes;
                if (pair_column(p) + 1 < count) own[step] = codes >> 16;
            }
            if (first_row + group + tile_lane() == 0)
                mixers[c].finished = Span::of(request.first + c * SIDE, count);
        }
    }

    // A token's pieces go to TOKEN_LANES neighbouring threads.
    DEVICE void start_copies(int c, int thread) const {
        constexpr int TOKEN_LANES = LOADERS / SIDE, MIXER_PIECES = sizeof(Mixers) / 16;
        Inputs &in = inputs(c);
        const int t = thread / TOKEN_LANES, column = thread % TOKEN_LANES * 8;
        const bool real = c * SIDE + t < request.count;
        const uint16_t *row = head.row(head.call.convolved, request.first + c * SIDE + t) + column;
#pragma unroll
        for (int i = 0; i < GDN_HEAD; i += 8 * TOKEN_LANES) {
            copy_16(&in.keys[Q][t][column + i], row + head.channel(0) + i, real);
            copy_16(&in.keys[K][t][column + i], row + head.channel(1) + i, real);
        }
        if (column < BAND) copy_16(&in.v[t][column], row + head.channel(2) + first_row, real);
#pragma unroll
        for (int i = 0; i < MIXER_PIECES; i += LOADERS)
            if (i + thread < MIXER_PIECES)
                copy_16(reinterpret_cast<uint4 *>(&in.mixers) + i + thread,
                        reinterpret_cast<const uint4 *>(mixers + c) + i + thread, c < chunks());
        commit_async_copies();
    }

    DEVICE void load(int thread) const {
#pragma unroll 1
        for (int c = -CHUNKS_AHEAD; c < chunks(); c++) {
            if (c >= -1) {
                wait_for_async_groups<CHUNKS_AHEAD - 2>(); // chunk c + 1 has come
                __syncthreads();
            }
            start_copies(c + CHUNKS_AHEAD, thread);
        }
        wait_for_async_groups<0>();
    }
};

// The convolution's state becomes the prompt's last tokens.
DEVICE void keep_history(const Head &head, const Request &request, int part) {
    if (!head.call.shape.convolves || part > 2 || !head.owns(part) || threadIdx.x >= GDN_HEAD)
        return;
    const int channel = head.channel(part) + threadIdx.x;
    uint16_t last[HISTORY];
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
        last[i] = head.row(head.call.qkv, request.first + request.count - HISTORY + i)[channel];
#pragma unroll
    for (int i = 0; i < HISTORY; i++)
        state_word<uint16_t>(head.call.filter, request.source, i, channel) = last[i];
}

// Grid: (BANDS * HV, requests), the last request first, since a pass has its prompt there.
template <bool F32>
__global__ void __launch_bounds__(CHUNK_THREADS, 2)
    run_prompts(const __grid_constant__ Decode parameters) {
    const Decode &call = hold_parameters(parameters);
    const int index = gridDim.y - 1 - blockIdx.y, band = blockIdx.x % BANDS;
    const Head head(call, blockIdx.x / BANDS);
    wait_for_previous_grid();
    Task &task = agree_on_task(call.batch, index);
    const Request request = task.request;
    if (!request.live || request.count <= SHORT) return;
    keep_history(head, request, band);
    if (LogLength(head, request).share(head, index, task) < 0) return;

    Mixers *mixers = call.mixers + first_mixers(index, request.first) +
                     int64_t{head.value} * first_mixers(call.batch.batch, call.batch.tokens);
    const Walk walk = {head, request, *reinterpret_cast<Shared *>(dynamic_shared()), mixers,
                       band * BAND};
    const int warp = lane_read<int>(threadIdx.x / WARP_SIZE, 0);
    start_next_grid();
    if (warp < STATE_WARPS)
        walk.carry_state<F32>(warp / 2, warp % 2);
    else if (warp < FIRST_LOADER)
        walk.write_outputs(warp - STATE_WARPS);
    else
        walk.load(threadIdx.x - FIRST_LOADER * WARP_SIZE);
}

} // namespace gdn::prompts

#endif
