// gdn_decode for prompts, in chunks of 16 tokens on the matrix cores. mixers.cuh has the
// arithmetic.
//
// `prepare_prompts` works out the mixers of all chunks at once. `run_prompts` then takes a head
// through its chunks in order; warp w holds rows 16 w to 16 w + 15 of the state as eight tiles.
// Both leave short requests, faults and idle tokens to decode_tokens, which has run before them and
// has emptied the logs.
#ifndef DECODED_KERNELS_GPU_GDN_PROMPTS_CUH
#define DECODED_KERNELS_GPU_GDN_PROMPTS_CUH

#include "kernels/gpu/gdn/mixers.cuh"
#include "kernels/gpu/gdn/pieces.cuh"

namespace gdn::prompts {

constexpr int TILES = GDN_HEAD / SIDE;
constexpr int SHORT = 7; // the most tokens of a request that is no prompt

struct alignas(16) Inputs {
    Vectors q, k, v;
    Mixers mixers;
};

// Where a prompt's mixers begin. No two prompts' overlap.
__host__ __device__ constexpr int first_mixers(int request, int first_token) {
    const int most_before = first_token / (SHORT + 1);
    return first_token / SIDE + (request < most_before ? request : most_before);
}

// Starts the copy of the thread's piece of q, k or v, for `part` 0, 1 or 2.
DEVICE void fetch(const Head &head, const uint16_t *qkv, bool real, int part, Vectors &vectors) {
    if (own_token() < SIDE)
        copy_16(&own_piece(vectors[own_token()]), qkv + head.channel(part) + own_column(), real);
}

// Grid: (mixers, HV).
static __global__ void __launch_bounds__(CHUNK_THREADS)
    prepare_prompts(const __grid_constant__ Decode parameters) {
    __shared__ Inputs in;
    __shared__ int found; // the chunk's first token times 32, plus its count
    const Decode &call = hold_parameters(parameters);
    const Head head(call, blockIdx.y);
    start_next_grid();
    wait_for_previous_grid();
    const Decay decay(head);
    bool finds = false;
#pragma unroll 1
    for (int r = threadIdx.x; r < call.batch.batch; r += CHUNK_THREADS) {
        const int first = load_index(call.batch.cu_seqlens, r);
        const int end = load_index(call.batch.cu_seqlens, r + 1);
        if (!is_range(first, end, call.batch.tokens, MAX_TOKENS) || end - first <= SHORT) continue;
        const int start = first + (static_cast<int>(blockIdx.x) - first_mixers(r, first)) * SIDE;
        if (start < first || start >= end) continue;
        found = start * 32 + min(end - start, SIDE);
        finds = true;
    }
    if (!__syncthreads_or(finds)) return;

    const int first = found / 32, count = found % 32;
    const uint16_t *qkv = head.row(call.qkv, first + own_token());
    fetch(head, qkv, own_token() < count, 0, in.q);
    fetch(head, qkv, own_token() < count, 1, in.k);
    float2 gates = {1, 0};
    if (threadIdx.x / WARP_SIZE == GATE_WARP && tile_lane() < count) {
        const uint16_t a = head.row(call.a, first + tile_lane())[head.value];
        const uint16_t b = head.row(call.b, first + tile_lane())[head.value];
        gates = {decay.of(call, a), sigmoid(bf16_to_float(b))};
    }
    wait_for_async_copies();
    __syncthreads();
    work_out(in.q, in.k, gates, call.scale,
             call.mixers[size_t{gridDim.x} * head.value + blockIdx.x]);
}

// sums += w * matrix^T, from those products of their parts that f32 can tell.
DEVICE void mix(Tile &sums, const Factors<3> &w, const uint16_t (&matrix)[3][SIDE][SIDE]) {
#pragma unroll
    for (int i = 2; i >= 0; i--) w.multiply(sums, load_factor(matrix[i], 0), 3 - i);
}

template <bool F32> struct State {
    Quad quads[TILES][TILE_QUADS]; // a lane's pairs, once `settle` has run

    static DEVICE int first_row() { return threadIdx.x / WARP_SIZE * SIDE; }

    template <class Visit> DEVICE void each(const Head &head, int slot, Visit visit) {
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++)
#pragma unroll
            for (int j = 0; j < TILES; j++)
                visit(quads[j][i], head.line(head.call.state, slot, first_row() + pair_row(i)),
                      j * SIDE + quad_column());
    }

    DEVICE void load(const Head &head, int slot) {
        each(head, slot, [](Quad &quad, char *row, int column) { quad.load<F32>(row, column); });
    }
    DEVICE void settle(const Head &head) {
        each(head, 0, [&](Quad &quad, char *, int) {
            quad.widen<F32>(head.call.state.dtype);
            exchange(quad.value);
        });
    }
    DEVICE void store(const Head &head, int slot) {
        each(head, slot, [&](Quad quad, char *row, int column) {
            exchange(quad.value);
            quad.store<F32>(head.call.state.dtype, row, column);
        });
    }

    DEVICE float &at(int j, int p, int i) {
        return quads[j][p % TILE_QUADS].value[p / TILE_QUADS * 2 + i];
    }

    // Gives w, and leaves the warp's rows of o for all 16 tokens.
    DEVICE Factors<3> recall(const Inputs &in, Vectors &o) {
        Tile s_k = {}, s_q = {}, w;
#pragma unroll
        for (int j = 0; j < TILES; j++) {
            Tile tile;
#pragma unroll
            for (int p = 0; p < PAIRS; p++) tile.pair[p] = {at(j, p, 0), at(j, p, 1)};
            const Factors<2> state(tile);
            state.multiply(s_k, load_factor(in.k, j * SIDE));
            state.multiply(s_q, load_factor(in.q, j * SIDE));
        }
        const Factor values = load_transposed(in.v, first_row());
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            const int t = pair_column(p) / 2;
            const float2 v = unpack_pair<bf16>(values.pair[p]), of_v = in.mixers.of_v[t];
            const float2 of_sk = in.mixers.of_sk[t], of_sq = in.mixers.of_sq[t];
            w.pair[p] = {of_v.x * v.x - of_sk.x * s_k.pair[p].x,
                         of_v.y * v.y - of_sk.y * s_k.pair[p].y};
            s_q.pair[p] = {of_sq.x * s_q.pair[p].x, of_sq.y * s_q.pair[p].y};
        }
        const Factors<3> parts(w);
        mix(s_q, parts, in.mixers.to_output);
#pragma unroll
        for (int p = 0; p < PAIRS; p++) {
            const uint32_t codes = pack_pair<bf16>(s_q.pair[p].x, s_q.pair[p].y);
            o[pair_column(p)][first_row() + pair_row(p)] = codes;
            o[pair_column(p) + 1][first_row() + pair_row(p)] = codes >> 16;
        }
        return parts;
    }

    // The matrix cores cut their sums off and do not round them, so the state stays out of those.
    DEVICE void update(const Inputs &in, const Factors<3> &w) {
        Tile sums = {};
        mix(sums, w, in.mixers.to_state);
        const Factors<3> u(sums);
        const float decay = in.mixers.decay;
#pragma unroll
        for (int j = 0; j < TILES; j++) {
            Tile added = {};
            u.multiply(added, load_transposed(in.k, j * SIDE));
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                at(j, p, 0) = fmaf(decay, at(j, p, 0), added.pair[p].x);
                at(j, p, 1) = fmaf(decay, at(j, p, 1), added.pair[p].y);
            }
        }
    }
};

// Grid: (HV, requests), the last request first, since a pass has its prompt there. A round starts
// the next chunk's copies, finishes the last chunk's outputs, and runs its own.
template <bool F32>
__global__ void __launch_bounds__(CHUNK_THREADS, 1)
    run_prompts(const __grid_constant__ Decode parameters) {
    __shared__ Inputs inputs[2];
    __shared__ __attribute__((aligned(16))) Vectors outputs[2];
    __shared__ __attribute__((aligned(16))) float weights[GDN_HEAD];
    const Decode &call = hold_parameters(parameters);
    const int index = gridDim.y - 1 - blockIdx.y;
    const Head head(call, blockIdx.x);
    start_next_grid();
    wait_for_previous_grid();
    Task &task = agree_on_task(call.batch, index);
    const Request request = task.request;
    if (!request.live || request.count <= SHORT) return;
    if (LogLength(head, request).share(head, index, task) < 0) return;

    const Mixers *mixers = call.mixers + first_mixers(index, request.first) +
                           int64_t{head.value} * first_mixers(call.batch.batch, call.batch.tokens);
    const int token = request.first + own_token();
    const uint16_t *qkv = head.row(call.qkv, token), *gate = head.vector(call.gate, token);
    uint16_t *out = head.vector(call.out, token);
    const auto is_real = [&](int c) { return own_token() < min(request.count - c * SIDE, SIDE); };
    const auto start = [&](int c) {
        Inputs &in = inputs[c % 2];
        fetch(head, qkv, is_real(c), 0, in.q);
        fetch(head, qkv, is_real(c), 1, in.k);
        fetch(head, qkv, is_real(c), 2, in.v);
        if (threadIdx.x < sizeof(Mixers) / 16)
            copy_16(reinterpret_cast<uint4 *>(&in.mixers) + threadIdx.x,
                    reinterpret_cast<const uint4 *>(mixers + c) + threadIdx.x,
                    c * SIDE < request.count);
        qkv += SIDE / 2 * call.qkv.stride[0];
    };
    uint4 gates = {};
    const auto finish = [&](int c) {
        const uint4 o = own_piece(outputs[c & 1][own_token() % SIDE]);
        const uint4 result = gated_norm(call, o, gates, weights);
        if (c >= 0 && is_real(c)) own_piece(out + c * SIDE / 2 * call.out.stride[0]) = result;
    };

    State<F32> state;
    start(0);
    state.load(head, request.source);
    if (threadIdx.x < GDN_HEAD)
        weights[threadIdx.x] =
            RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, threadIdx.x)
                .widen(call.norm_weight.dtype);
    state.settle(head);
    const int chunks = divide_up(request.count, SIDE);
#pragma unroll 1
    for (int c = 0; c < chunks; c++) {
        wait_for_async_copies();
        __syncthreads();
        start(c + 1);
        finish(c - 1);
        if (is_real(c)) gates = load_piece(gate);
        gate += SIDE / 2 * call.gate.stride[0];
        state.update(inputs[c % 2], state.recall(inputs[c % 2], outputs[c % 2]));
    }
    wait_for_async_copies();
    __syncthreads();
    finish(chunks - 1);
    state.store(head, request.source);
}

} // namespace gdn::prompts

#endif
