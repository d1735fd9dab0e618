// gdn_decode 16 tokens at a time, on the matrix cores, for prompts and for logs. mixers.cuh has the
// arithmetic. Grid: (HV, requests); warp w holds rows 16 w to 16 w + 15 of the state as eight
// tiles.
//
// A log is a chunk that is not yet full: its entries and the new tokens are one chunk, which gives
// outputs and leaves the state alone. If they do not fit, the entries go first as a chunk of their
// own, and the state takes them in.
//
// A block works out a chunk's mixers while its state is on the way. For a prompt that would be most
// of its time, so `prepare_prompts` does it first, for all chunks at once.
#ifndef DECODED_KERNELS_GPU_GDN_CHUNKS_CUH
#define DECODED_KERNELS_GPU_GDN_CHUNKS_CUH

#include "kernels/gpu/gdn/mixers.cuh"

namespace gdn::chunks {

constexpr int TILES = GDN_HEAD / SIDE, PIECES = GDN_HEAD / 8; // of 16 bytes, in a vector

struct Chunk {
    int logged;       // entries of the log
    int first, count; // and then tokens of the call
};

struct alignas(16) Inputs {
    Vectors q, k, v;
    Mixers mixers;
};

// Where the mixers of a request of more than SIDE tokens begin. No two requests' overlap.
__host__ __device__ constexpr int first_mixers(int request, int first_token) {
    return first_token / SIDE + (request < first_token / SIDE ? request : first_token / SIDE);
}

// Thread (t, piece) moves and finishes eight channels of token t.
DEVICE int own_token() { return threadIdx.x / PIECES; }
DEVICE int own_column() { return threadIdx.x % PIECES * 8; }

// Starts the copy of q, k or v, for `part` 0, 1 or 2. A log has no q.
DEVICE void fetch(const Head &head, int slot, Chunk chunk, int part, Vectors &vectors) {
    const int t = own_token();
    if (t >= SIDE) return;
    const uint16_t *source =
        t < chunk.logged
            ? head.log_row(slot, (part == 2 ? LOG_V : LOG_K) + t)
            : head.row(head.call.qkv, chunk.first + t - chunk.logged) + head.channel(part);
    copy_16(&vectors[t][own_column()], source + own_column(),
            t < chunk.logged ? part > 0 : t < chunk.logged + chunk.count);
}

DEVICE Gates load_gates(const Head &head, int slot, Chunk chunk) {
    const int t = tile_lane(), token = chunk.first + t - chunk.logged;
    if (threadIdx.x / WARP_SIZE != GATE_WARP || t >= chunk.logged + chunk.count) return {};
    const uint16_t *a = head.row(head.call.a, token) + head.value;
    const uint16_t *b = head.row(head.call.b, token) + head.value;
    if (t < chunk.logged) {
        a = head.log_row(slot, LOG_NOTES) + LOG_A + t;
        b = head.log_row(slot, LOG_NOTES) + LOG_B + t;
    }
    return {load_once<uint16_t>(a), load_once<uint16_t>(b)};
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
        if (!is_range(first, end, call.batch.tokens, MAX_TOKENS) || end - first <= SIDE) continue;
        const int start = first + (static_cast<int>(blockIdx.x) - first_mixers(r, first)) * SIDE;
        if (start < first || start >= end) continue;
        found = start * 32 + min(end - start, SIDE);
        finds = true;
    }
    if (!__syncthreads_or(finds)) return;

    const Chunk chunk = {0, found / 32, found % 32};
    fetch(head, 0, chunk, 0, in.q);
    fetch(head, 0, chunk, 1, in.k);
    const Gates gates = load_gates(head, 0, chunk);
    wait_for_async_copies();
    __syncthreads();
    work_out(call, decay, in.q, in.k, gates, chunk.count,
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

// The token of the call that this thread finishes, or -1.
DEVICE int token_to_finish(Chunk chunk) {
    const int t = own_token() - chunk.logged;
    return t >= 0 && t < chunk.count ? chunk.first + t : -1;
}

// The gated RMS norm.
DEVICE void finish(const Head &head, const Vectors &o, const float (&weights)[GDN_HEAD],
                   uint4 gates, int token) {
    const Decode &call = head.call;
    if (!any_lane(token >= 0)) return;
    Octet values =
        Octet::unpack<bf16>(*reinterpret_cast<const uint4 *>(&o[own_token()][own_column()]));
    const Octet gate = Octet::unpack<bf16>(gates);
    float squares = 0;
#pragma unroll
    for (float value : values.value) squares = fmaf(value, value, squares);
    const float factor = rsqrtf(lane_sum<PIECES>(squares) / GDN_HEAD + call.norm_eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.value[i] *=
            factor * (weights[own_column() + i] * activate(call.shape.activation, gate.value[i]));
    if (token >= 0)
        *reinterpret_cast<uint4 *>(head.vector(call.out, token) + own_column()) =
            values.pack<bf16>();
}

DEVICE void append_to_log(const Head &head, int slot, Chunk chunk, const Inputs &in, Gates gates) {
    const auto copy = [&](int first_row, const Vectors &vectors) {
        *reinterpret_cast<uint4 *>(head.log_row(slot, first_row + own_token()) + own_column()) =
            *reinterpret_cast<const uint4 *>(&vectors[own_token()][own_column()]);
    };
    if (token_to_finish(chunk) >= 0) copy(LOG_K, in.k), copy(LOG_V, in.v);
    const int t = tile_lane();
    if (threadIdx.x / WARP_SIZE != GATE_WARP || t < chunk.logged || t >= chunk.logged + chunk.count)
        return;
    head.log_row(slot, LOG_NOTES)[LOG_A + t] = gates.a;
    head.log_row(slot, LOG_NOTES)[LOG_B + t] = gates.b;
    if (t == chunk.logged)
        head.counts(slot) = log_counts(chunk.logged, chunk.count, head.call.batch.drafts);
}

// Chunk c of a request's tokens, with no log.
DEVICE Chunk chunk_of(const Request &request, int c) {
    return {0, request.first + c * SIDE, min(request.count - c * SIDE, SIDE)};
}

// A round starts the next chunk's copies, finishes the last chunk's outputs, and runs its own.
template <bool F32>
DEVICE void run(const Head &head, const Decay &decay, const float (&weights)[GDN_HEAD],
                const Request &request, int entries, const Mixers *prepared, State<F32> &state) {
    __shared__ Inputs inputs[2];
    __shared__ __attribute__((aligned(16))) Vectors outputs[2];
    const Decode &call = head.call;
    const int slot = request.source, end = divide_up(request.count, SIDE);
    // Chunk -1 is a log that goes first by itself.
    const int begin = entries > 0 && entries + request.count > SIDE ? -1 : 0;
    const bool logs = call.shape.logs && request.count <= SIDE;
    const auto start = [&](int c, Chunk chunk) {
        Inputs &in = inputs[c & 1];
        fetch(head, slot, chunk, 0, in.q);
        fetch(head, slot, chunk, 1, in.k);
        fetch(head, slot, chunk, 2, in.v);
        if (!prepared || c < 0) return load_gates(head, slot, chunk);
        if (threadIdx.x < sizeof(Mixers) / 16)
            copy_16(reinterpret_cast<uint4 *>(&in.mixers) + threadIdx.x,
                    reinterpret_cast<const uint4 *>(prepared + c) + threadIdx.x, true);
        return Gates{};
    };

    Chunk chunk = {entries, request.first, begin < 0 ? 0 : min(request.count, SIDE)};
    Gates next = start(begin, chunk);
    uint4 output_gates = {};
    int token = -1;
#pragma unroll 1
    for (int c = begin;; chunk = chunk_of(request, ++c)) {
        Inputs &in = inputs[c & 1];
        const Gates gates = next;
        wait_for_async_copies();
        __syncthreads();
        if (c + 1 < end) next = start(c + 1, chunk_of(request, c + 1));
        finish(head, outputs[~c & 1], weights, output_gates, token);
        if (c == end) break;

        token = token_to_finish(chunk);
        if (token >= 0)
            output_gates = load_once<uint4>(head.vector(call.gate, token) + own_column());
        if (!prepared || c < 0) {
            work_out(call, decay, in.q, in.k, gates, chunk.logged + chunk.count, in.mixers);
            __syncthreads();
        }
        if (logs && c == 0) append_to_log(head, slot, chunk, in, gates);
        if (c == begin) state.settle(head);
        const Factors<3> w = state.recall(in, outputs[c & 1]);
        if (logs && c == 0) continue;
        state.update(in, w);
        if (logs || c == end - 1) state.store(head, slot);
    }
    if (!logs && entries > 0 && threadIdx.x == 0) head.counts(slot) = 0;
}

// The last request goes first, since a pass has its prompt there.
template <bool F32>
__global__ void __launch_bounds__(CHUNK_THREADS, 2)
    decode_chunks(const __grid_constant__ Decode parameters) {
    __shared__ __attribute__((aligned(16))) float weights[GDN_HEAD];
    const Decode &call = hold_parameters(parameters);
    const int index = gridDim.y - 1 - blockIdx.y;
    const Head head(call, blockIdx.x);
    start_next_grid();
    if (!call.early_state) wait_for_previous_grid();
    const Decay decay(head);
    const RawFloat weight =
        RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, threadIdx.x % GDN_HEAD);
    Task &task = agree_on_task(call.batch, index);
    const Request &request = task.request;
    const LogLength length(head, request);
    State<F32> state;
    if (request.live) state.load(head, request.source);
    if (threadIdx.x < GDN_HEAD) weights[threadIdx.x] = weight.widen(call.norm_weight.dtype);
    const int entries = length.share(head, index, task);
    const bool live = request.live && entries >= 0;

    wait_for_previous_grid();
    if (live) {
        const Mixers *prepared = nullptr;
        if (call.mixers && request.count > SIDE)
            prepared = call.mixers + first_mixers(index, request.first) +
                       int64_t{head.value} * first_mixers(call.batch.batch, call.batch.tokens);
        run(head, decay, weights, request, entries, prepared, state);
    }
    finish_idle(head, index, task, live);
}

} // namespace gdn::chunks

#endif
