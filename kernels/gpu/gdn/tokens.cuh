// gdn_decode one token at a time, shaped for the latency of a single one. Grid: (SPLIT * HV,
// requests). SPLIT blocks share a head's rows, as rows.cuh lays them out, and the first of them
// writes all but the state. Thread c convolves channel c of q and of k; thread 128 + c has that of
// v, and at the end writes that of the output.
//
// Where the program allows, all but the token's own inputs is loaded while the previous kernel
// still runs. On chips where nothing can be, the state is asked for first and all else meanwhile. A
// log is replayed as tokens without output, and left empty.
//
// The value heads of a key head all read its q and k in the convolution's state, and the last of
// them to have done so writes them back.
#ifndef DECODED_KERNELS_GPU_GDN_TOKENS_CUH
#define DECODED_KERNELS_GPU_GDN_TOKENS_CUH

#include "kernels/gpu/gdn/exchange.cuh"
#include "kernels/gpu/gdn/filter.cuh"

namespace gdn::tokens {

constexpr int KEY_WARPS = GDN_HEAD / WARP_SIZE;

struct Shared {
    Vector q, k, v;           // not normalised
    float sums[KEY_WARPS][4]; // q . q, k . k and q . k over a warp's channels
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
        if (MAY_START_EARLY) pin(first), pin(second), pin(a), pin(b);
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
    DEVICE uint32_t step(uint32_t pair) { return convolve_pair(filters, history, pair); }
    DEVICE void store(const Head &head, int slot) const {
#pragma unroll
        for (int row = 0; row < HISTORY; row++) {
            kept(head, slot, row, 0) = history[row];
            if (has_keys()) kept(head, slot, row, 1) = history[row] >> 16;
        }
    }
};

DEVICE void share_keys(Shared &shared, float2 qk) {
    shared.q.value[own_channel()] = qk.x;
    shared.k.value[own_channel()] = qk.y;
    const float sums[] = {lane_sum<WARP_SIZE>(qk.x * qk.x), lane_sum<WARP_SIZE>(qk.y * qk.y),
                          lane_sum<WARP_SIZE>(qk.x * qk.y)};
#pragma unroll
    for (int i = 0; i < 3; i++)
        if (threadIdx.x % WARP_SIZE == 0) shared.sums[threadIdx.x / WARP_SIZE][i] = sums[i];
}

// With S the state before the step and u what it adds along k, o = decay * (S q) + u (k . q).
template <bool F32, int ROWS>
DEVICE void recall(Rows<F32, ROWS> &rows, const Shared &shared, float scale, float (&u)[ROWS],
                   float (&o)[ROWS]) {
    float sums[3] = {};
    rows.multiply(shared.k, u);
    rows.multiply(shared.q, o);
#pragma unroll
    for (const auto &part : shared.sums)
#pragma unroll
        for (int i = 0; i < 3; i++) sums[i] += part[i];
    const float q_scale = rsqrtf(sums[0] + L2_NORM_EPS) * scale;
    const float k_scale = rsqrtf(sums[1] + L2_NORM_EPS);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        u[i] =
            shared.beta * k_scale * (shared.v.value[rows.row(i)] - shared.decay * k_scale * u[i]);
        o[i] = q_scale * (shared.decay * o[i] + u[i] * sums[2]);
        o[i] = unpack_pair<bf16>(pack_pair<bf16>(o[i], 0)).x;
    }
}

// This thread's channel of the gated RMS norm.
DEVICE uint16_t normalise(const Decode &call, const Vector &o, float gain) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < KEY_WARPS; i++) {
        const float value = o.value[threadIdx.x % WARP_SIZE + i * WARP_SIZE];
        squares = fmaf(value, value, squares);
    }
    const float factor = rsqrtf(lane_sum<WARP_SIZE>(squares) / GDN_HEAD + call.norm_eps);
    return pack_pair<bf16>(o.value[own_channel()] * factor * gain, 0);
}

// Counts the blocks that need a key head's old q and k no more. The answer is not awaited until
// `is_last`. Every head arrives, whatever its request is.
struct Readers {
    uint32_t *counter = nullptr;
    uint32_t last, before = 0;

    DEVICE Readers(const Head &head, int index, bool leads)
        : last(head.call.shape.value_heads / head.call.shape.key_heads - 1) {
        if (head.call.readers && leads && threadIdx.x == 0)
            counter = &head.call.readers[index * head.call.shape.key_heads + head.key];
    }
    DEVICE void arrive() {
        if (counter) before = atomicInc(counter, last);
    }
    DEVICE bool is_last() const { return __syncthreads_or(before == last); }
};

// Clusters do not cover the SMs evenly, so two of their blocks must fit beside the projection's.
template <bool F32, int SPLIT>
__global__ void __launch_bounds__(ROW_THREADS, SPLIT > 1 ? blocks_per_sm(4, 2) : 2)
    decode_tokens(const __grid_constant__ Decode parameters) {
    constexpr int ROWS = GDN_HEAD / ROW_STEP / SPLIT;
    __shared__ Shared buffers[2];
    __shared__ Exchange<SPLIT> exchange;
    const Decode &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    const Head head(call, blockIdx.x / SPLIT);
    const bool leads = blockIdx.x % SPLIT == 0;
    const bool convolves = call.filter.state.dtype;

    start_next_grid();
    exchange.open();
    if (!call.early.weights) wait_for_previous_grid();
    Decay decay;
    RawFloat weight;
    Convolution convolution;
    const auto load_weights = [&] {
        decay = Decay(head);
        weight = RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, own_channel());
        if (convolves) convolution.load_filters(head);
    };
    if (MAY_START_EARLY) load_weights();

    if (!call.early.state) wait_for_previous_grid();
    Task &task = agree_on_task(call.batch, index);
    const Request &request = task.request;
    const LogLength length(head, request);
    Rows<F32, ROWS> rows(blockIdx.x % SPLIT * ROWS * ROW_STEP);
    if (request.live) rows.load(head, request.source);
    Inputs next;
    if (!MAY_START_EARLY) {
        if (request.live) next = Places(head, request, 0, 0).load();
        load_weights();
    }
    if (request.live && convolves) convolution.start(head, request.source);
    const int entries = length.share(head, index, task);
    const int count = request.count > call.longest ? 0 : request.count;
    bool live = request.live && entries >= 0;
    live = exchange.agree(live ? entries + count : -1) && live;
    Readers readers(head, index, leads);
    const Places places(head, request, entries, -entries);

    wait_for_previous_grid();
    readers.arrive();
    if (live) {
        if (MAY_START_EARLY || entries > 0) next = places.load();
        rows.widen(head);
#pragma unroll 1
        for (int t = -entries; t < count; t++) {
            Shared &shared = buffers[t & 1];
            const Inputs in = next;
            const bool ends = t + 1 == count;
            if (!ends) next = Places(head, request, entries, t + 1).load();
            uint32_t pair = in.first | uint32_t{in.second} << 16;
            if (convolves && t >= 0) pair = convolution.step(pair);
            if (has_keys()) {
                share_keys(shared, unpack_pair<bf16>(pair));
            } else {
                shared.v.value[own_channel()] = unpack_pair<bf16>(pair).x;
                const float kept = decay.of(call, in.a), beta = sigmoid(bf16_to_float(in.b));
                if (own_channel() == 0) shared.decay = kept, shared.beta = beta;
            }
            __syncthreads();
            const float gain = weight.widen(call.norm_weight.dtype) *
                               activate(call.shape.activation, bf16_to_float(in.second));
            float u[ROWS], o[ROWS];
            recall(rows, shared, call.scale, u, o);
#pragma unroll
            for (int i = 0; i < ROWS; i++) exchange.send(t + entries, rows.row(i), o[i]);
            const Vector &whole = exchange.receive(t + entries);
            if (t >= 0 && leads && !has_keys())
                head.vector(call.out, request.first + t)[own_channel()] =
                    normalise(call, whole, gain);
            rows.update(shared.decay, u, shared.k);
            const int slot = call.batch.slot_for_each ? task.destinations[t]
                             : ends                   ? request.source
                                                      : -1;
            if (slot >= 0) rows.store(head, slot);
        }
        if (leads && entries > 0 && threadIdx.x == 0) head.counts(request.source) = 0;
        if (leads && convolves && count > 0 && (readers.is_last() || !has_keys()))
            convolution.store(head, request.source);
    }
    if (leads) finish_idle(head, index, task, live);
}

} // namespace gdn::tokens

#endif
