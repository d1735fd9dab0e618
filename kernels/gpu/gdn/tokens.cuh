// gdn_decode one token at a time, shaped for the latency of a single one. Grid: (HV, requests).
//
//   the state    thread t holds rows t / 8, + 32, ... and of each the quads t % 8, + 8, ...
//   a token      thread c convolves channel c of q and of k; thread 128 + c has that of v, and at
//                the end writes that of the output.
//
// Where the program allows, all but the token's own inputs is loaded while the previous kernel
// still runs. A log is replayed as tokens without output, and left empty.
//
// The value heads of a key head all read its q and k in the convolution's state, and the last of
// them to have done so writes them back.
#ifndef DECODED_KERNELS_GPU_GDN_TOKENS_CUH
#define DECODED_KERNELS_GPU_GDN_TOKENS_CUH

#include "kernels/gpu/gdn/filter.cuh"
#include "kernels/gpu/gdn/head.cuh"

namespace gdn::tokens {

constexpr int THREADS = 2 * GDN_HEAD, LANES = 8, KEY_WARPS = GDN_HEAD / WARP_SIZE;
constexpr int ROW_STEP = THREADS / LANES, ROWS = GDN_HEAD / ROW_STEP, QUADS = GDN_HEAD / 4 / LANES;

struct alignas(16) Four {
    float value[4];
};

struct Shared {
    Four q[GDN_HEAD / 4], k[GDN_HEAD / 4]; // not normalised
    Four sums[KEY_WARPS];                  // q . q, k . k and q . k over a warp's channels
    float v[GDN_HEAD], o[GDN_HEAD];
    float decay, beta;
};

DEVICE bool has_keys() { return threadIdx.x < GDN_HEAD; }
DEVICE int own_channel() { return threadIdx.x % GDN_HEAD; }

// A thread's bf16 codes of one token: q and k; or v and the gate, with a and b.
struct Inputs {
    uint16_t first, second, a, b;
};

// Where those are. A negative `t` counts back from the end of the log.
struct Places {
    const uint16_t *first, *second, *a, *b;

    DEVICE Places(const Head &head, const Request &request, int entries, int t) {
        const Decode &call = head.call;
        if (t < 0) {
            const uint16_t *notes = head.log_row(request.source, LOG_NOTES) + entries + t;
            first = head.log_row(request.source, (has_keys() ? LOG_K : LOG_V) + entries + t);
            second = first;
            a = notes + LOG_A;
            b = notes + LOG_B;
        } else {
            const int token = request.first + t;
            const uint16_t *qkv = head.row(call.qkv, token);
            first = qkv + head.channel(has_keys() ? 0 : 2);
            second = has_keys() ? qkv + head.channel(1) : head.vector(call.gate, token);
            a = head.row(call.a, token) + head.value;
            b = head.row(call.b, token) + head.value;
        }
        first += own_channel();
        second += own_channel();
        pin(first), pin(second), pin(a), pin(b);
    }

    DEVICE Inputs load() const {
        return {load_once<uint16_t>(first), load_once<uint16_t>(second), load_once<uint16_t>(a),
                load_once<uint16_t>(b)};
    }
};

// A thread's two channels: q and k, or v twice.
struct Convolution {
    Filter filters[2] = {};
    uint32_t history[HISTORY] = {};

    static DEVICE int channel(const Head &head, int i) {
        return head.channel(has_keys() ? i : 2) + own_channel();
    }
    static DEVICE uint16_t &kept(const Head &head, int slot, int row, int i) {
        return state_word<uint16_t>(head.call.filter, slot, row, channel(head, i));
    }

    DEVICE void load_filters(const Head &head) {
#pragma unroll
        for (int i = 0; i < 2; i++) filters[i].load(head.call.filter, channel(head, i));
    }
    DEVICE void start(const Head &head, int slot) {
#pragma unroll
        for (int row = 0; row < HISTORY; row++)
            history[row] = kept(head, slot, row, 0) | uint32_t{kept(head, slot, row, 1)} << 16;
#pragma unroll
        for (Filter &filter : filters) filter.widen(head.call.filter);
    }
    DEVICE uint32_t step(uint32_t pair) {
        const uint32_t result = pack_pair<bf16>(filters[0].apply(history, pair, false),
                                                filters[1].apply(history, pair, true));
        remember(history, pair);
        return result;
    }
    DEVICE void store(const Head &head, int slot) const {
#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            kept(head, slot, row, 0) = history[row];
            if (has_keys()) kept(head, slot, row, 1) = history[row] >> 16;
        }
    }
};

DEVICE void share_keys(Shared &shared, float2 qk) {
    shared.q[own_channel() / 4].value[own_channel() % 4] = qk.x;
    shared.k[own_channel() / 4].value[own_channel() % 4] = qk.y;
    const Four sums = {{lane_sum<WARP_SIZE>(qk.x * qk.x), lane_sum<WARP_SIZE>(qk.y * qk.y),
                        lane_sum<WARP_SIZE>(qk.x * qk.y), 0}};
    if (threadIdx.x % WARP_SIZE == 0) shared.sums[threadIdx.x / WARP_SIZE] = sums;
}

template <bool F32> struct Rows {
    Quad quads[ROWS][QUADS];
    float updates[ROWS], decay; // of the token in hand

    static DEVICE int row(int i) { return threadIdx.x / LANES + i * ROW_STEP; }
    static DEVICE int place(int j) { return threadIdx.x % LANES + j * LANES; }

    template <class Visit> DEVICE void each(const Head &head, int slot, Visit visit) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
#pragma unroll
            for (int j = 0; j < QUADS; j++)
                visit(quads[i][j], head.line(head.call.state, slot, row(i)), 4 * place(j));
    }

    // With S the state before the step and u what it adds along k, o = decay * (S q) + u (k . q).
    DEVICE void recall(Shared &shared, float scale) {
        float s_k[ROWS] = {}, s_q[ROWS] = {}, sums[3] = {};
#pragma unroll
        for (int j = 0; j < QUADS; j++) {
            const Four q = shared.q[place(j)], k = shared.k[place(j)];
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    s_k[i] = fmaf(quads[i][j].value[c], k.value[c], s_k[i]);
                    s_q[i] = fmaf(quads[i][j].value[c], q.value[c], s_q[i]);
                }
        }
#pragma unroll
        for (const Four part : shared.sums)
#pragma unroll
            for (int i = 0; i < 3; i++) sums[i] += part.value[i];
        const float q_scale = rsqrtf(sums[0] + L2_NORM_EPS) * scale;
        const float k_scale = rsqrtf(sums[1] + L2_NORM_EPS);
        const float rate = shared.beta * k_scale;
        decay = shared.decay;
        float o[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            updates[i] = rate * (shared.v[row(i)] - decay * k_scale * lane_sum<LANES>(s_k[i]));
            o[i] = q_scale * (decay * lane_sum<LANES>(s_q[i]) + updates[i] * sums[2]);
        }
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (threadIdx.x % LANES == 0)
                shared.o[row(i)] = unpack_pair<bf16>(pack_pair<bf16>(o[i], 0)).x;
    }

    DEVICE void update(const Shared &shared) {
#pragma unroll
        for (int j = 0; j < QUADS; j++) {
            const Four k = shared.k[place(j)];
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int c = 0; c < 4; c++)
                    quads[i][j].value[c] =
                        fmaf(updates[i], k.value[c], quads[i][j].value[c] * decay);
        }
    }
};

// This thread's channel of the gated RMS norm.
DEVICE uint16_t normalise(const Decode &call, const Shared &shared, float gain) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < KEY_WARPS; i++) {
        const float o = shared.o[threadIdx.x % WARP_SIZE + i * WARP_SIZE];
        squares = fmaf(o, o, squares);
    }
    const float factor = rsqrtf(lane_sum<WARP_SIZE>(squares) / GDN_HEAD + call.norm_eps);
    return pack_pair<bf16>(shared.o[own_channel()] * factor * gain, 0);
}

// Counts the blocks that need a key head's old q and k no more. The answer is not awaited until
// `is_last`. Every block arrives, whatever its request is.
struct Readers {
    uint32_t *counter = nullptr;
    uint32_t last, before = 0;

    DEVICE Readers(const Head &head, int index)
        : last(head.call.shape.value_heads / head.call.shape.key_heads - 1) {
        if (head.call.readers && threadIdx.x == 0)
            counter = &head.call.readers[index * head.call.shape.key_heads + head.key];
        __syncthreads();
    }
    DEVICE void arrive() {
        if (counter) before = atomicInc(counter, last);
    }
    DEVICE bool is_last() const { return __syncthreads_or(before == last); }
};

template <bool F32>
__global__ void __launch_bounds__(THREADS, 2)
    decode_tokens(const __grid_constant__ Decode parameters) {
    __shared__ Shared buffers[2];
    const Decode &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    const Head head(call, blockIdx.x);
    const dcd_dtype dtype = call.state.dtype;
    const bool convolves = call.filter.state.dtype;

    start_next_grid();
    if (!call.early_weights) wait_for_previous_grid();
    const Decay decay(head);
    const RawFloat weight =
        RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, own_channel());
    Convolution convolution;
    if (convolves) convolution.load_filters(head);

    if (!call.early_state) wait_for_previous_grid();
    Task &task = agree_on_task(call.batch, index);
    const Request &request = task.request;
    const LogLength length(head, request);
    Rows<F32> rows;
    if (request.live)
        rows.each(head, request.source,
                  [](Quad &quad, const char *row, int column) { quad.load<F32>(row, column); });
    if (request.live && convolves) convolution.start(head, request.source);
    const int entries = length.share(head, index, task);
    const bool live = request.live && entries >= 0;

    Readers readers(head, index);
    const Places places(head, request, entries, -entries);

    wait_for_previous_grid();
    readers.arrive();
    if (live) {
        Inputs next = places.load();
        rows.each(head, 0, [&](Quad &quad, const char *, int) { quad.widen<F32>(dtype); });
#pragma unroll 1
        for (int t = -entries; t < request.count; t++) {
            Shared &shared = buffers[t & 1];
            const Inputs in = next;
            const bool ends = t + 1 == request.count;
            if (!ends) next = Places(head, request, entries, t + 1).load();
            uint32_t pair = in.first | uint32_t{in.second} << 16;
            if (convolves && t >= 0) pair = convolution.step(pair);
            if (has_keys()) {
                share_keys(shared, unpack_pair<bf16>(pair));
            } else {
                shared.v[own_channel()] = unpack_pair<bf16>(pair).x;
                const float kept = decay.of(call, in.a), beta = sigmoid(bf16_to_float(in.b));
                if (own_channel() == 0) shared.decay = kept, shared.beta = beta;
            }
            __syncthreads();
            const float gain = weight.widen(call.norm_weight.dtype) *
                               activate(call.shape.activation, bf16_to_float(in.second));
            rows.recall(shared, call.scale);
            __syncthreads();
            if (t >= 0 && !has_keys())
                head.vector(call.out, request.first + t)[own_channel()] =
                    normalise(call, shared, gain);
            rows.update(shared);
            const int slot = call.batch.slot_for_each ? task.destinations[t]
                             : ends                   ? request.source
                                                      : -1;
            if (slot < 0) continue;
            rows.each(head, slot, [&](const Quad &quad, char *row, int column) {
                quad.store<F32>(dtype, row, column);
            });
        }
        if (entries > 0 && threadIdx.x == 0) head.counts(request.source) = 0;
        if (convolves && (readers.is_last() || !has_keys()))
            convolution.store(head, request.source);
    }
    finish_idle(head, index, task, live);
}

} // namespace gdn::tokens

#endif
