// gdn_decode with tokens that stay in a log. Grid: (HV, requests). The tokens are laid out as in
// pieces.cuh. The state waits in the L2 and comes half at a time, which leaves registers for more
// blocks.
//
// A step is S' = d S (I - beta k k^T) + beta v k^T, so S' x = S x' + c v, where c = beta (k . x)
// and x' = d (x - c k). A token's q goes back in this way through itself and all the tokens before
// it, while the state is still on its way. One product with the state in memory then completes its
// o. Only when the log overflows does the state take in the entries, as one chunk of a prompt.
#ifndef DECODED_KERNELS_GPU_GDN_LOGGED_CUH
#define DECODED_KERNELS_GPU_GDN_LOGGED_CUH

#include "kernels/gpu/gdn/pieces.cuh"
#include "kernels/gpu/gdn/rows.cuh"
#include "kernels/gpu/gdn/state_tiles.cuh"

namespace gdn::logged {

static_assert(LOG_TOKENS == SIDE);
constexpr int NEW = LOG_TOKENS, QUERIES = 2 * LOG_TOKENS, WARP_TOKENS = WARP_SIZE / PIECES;
constexpr int THREADS = CHUNK_THREADS, WARPS = THREADS / WARP_SIZE;
constexpr int BLOCKS = 3, OWN_BLOCKS = blocks_per_sm(BLOCKS, 2); // on an SM: Hopper's, this chip's

// Vectors are numbered: the log's entries, from NEW on the new tokens, and from QUERIES on their q.
// Zeros follow the last entry.
struct alignas(16) Shared {
    uint16_t keys[QUERIES + LOG_TOKENS][GDN_HEAD + 8], v[QUERIES][GDN_HEAD + 8];
    float2 gates[QUERIES]; // decay and beta
    uint16_t output_gates[LOG_TOKENS][GDN_HEAD];
    Vector weights;
    union {
        struct {
            Vector x[LOG_TOKENS], o[LOG_TOKENS];
            Square dots[3][2]; // of all keys with the k; but [0][1] has the q with each other
        } back;
        struct {
            Product s_k[GDN_HEAD / SIDE][1];
            Mixers mixers;
        } overflow;
    };

    DEVICE const Vectors &sixteen(int number) const {
        return reinterpret_cast<const Vectors &>(keys[SIDE * number]);
    }
    DEVICE float dot(unsigned i, unsigned j) const {
        return back.dots[i / SIDE][j / SIDE][i % SIDE][j % SIDE];
    }
};

// Up to 16 tokens of a request, on a log of `entries`.
struct Step {
    int slot, entries, first, count;

    DEVICE bool overflows() const { return entries + count > LOG_TOKENS; }
    DEVICE int kept() const { return overflows() ? 0 : entries; }
};

// Whether some of this warp's threads have one of the first `count` tokens.
DEVICE bool warp_has(int count) { return own_token() / WARP_TOKENS * WARP_TOKENS < count; }

// The decays and betas of the entries and the tokens, by 32 lanes.
struct Notes {
    const int index = tile_lane();
    uint16_t a = 0, b = 0;

    DEVICE bool is_new(Step step) const { return index >= NEW && index < NEW + step.count; }
    DEVICE bool is_used(Step step) const { return index < step.entries || is_new(step); }

    DEVICE void gather(const Head &head, Step step, Shared &shared) {
        const Decode &call = head.call;
        const Decay decay(head);
        const uint16_t *note = head.log_row(step.slot, LOG_NOTES) + index;
        const int token = step.first + index - NEW;
        if (is_used(step)) {
            const bool fresh = is_new(step);
            a = load_once<uint16_t>(fresh ? head.row(call.a, token) + head.value : note + LOG_A);
            b = load_once<uint16_t>(fresh ? head.row(call.b, token) + head.value : note + LOG_B);
        }
        const float2 gates = {decay.of(call, a), sigmoid(bf16_to_float(b))};
        if (index < QUERIES) shared.gates[index] = is_used(step) ? gates : float2{1, 0};
    }

    DEVICE void append(const Head &head, Step step) const {
        if (!is_new(step)) return;
        uint16_t *note = head.log_row(step.slot, LOG_NOTES) + step.kept() + index - NEW;
        note[LOG_A] = a;
        note[LOG_B] = b;
        if (index == NEW)
            head.counts(step.slot) = log_counts(step.kept(), step.count, head.call.batch.drafts);
    }
};

// Brings the entries and the tokens to shared memory, and then adds the tokens to the log.
DEVICE void gather(const Head &head, Step step, Shared &shared) {
    const Decode &call = head.call;
    const int t = own_token();
    const bool has_notes = threadIdx.x / WARP_SIZE == GATE_WARP;
    uint4 old_k = {}, old_v = {}, q = {}, k = {}, v = {}, gate = {};
    if (t < step.entries) {
        old_k = load_piece(head.log_row(step.slot, LOG_K + t));
        old_v = load_piece(head.log_row(step.slot, LOG_V + t));
    }
    if (t < step.count) {
        const uint16_t *qkv = head.row(call.qkv, step.first + t);
        q = load_piece(qkv + head.channel(0));
        k = load_piece(qkv + head.channel(1));
        v = load_piece(qkv + head.channel(2));
        gate = load_piece(head.vector(call.gate, step.first + t));
    }
    Notes notes;
    if (has_notes) notes.gather(head, step, shared);

    if (t < LOG_TOKENS) {
        own_piece(shared.keys[t]) = old_k;
        own_piece(shared.v[t]) = old_v;
    }
    if (t < step.count) {
        own_piece(shared.keys[QUERIES + t]) = q;
        own_piece(shared.keys[NEW + t]) = k;
        own_piece(shared.v[NEW + t]) = v;
        own_piece(shared.output_gates[t]) = gate;
    }
    __syncthreads();

    if (t < step.count) {
        own_piece(head.log_row(step.slot, LOG_K + step.kept() + t)) = k;
        own_piece(head.log_row(step.slot, LOG_V + step.kept() + t)) = v;
    }
    if (has_notes) notes.append(head, step);
}

template <bool F32> DEVICE void take_in(const Head &head, int slot, Shared &shared) {
    const Vectors &k = shared.sixteen(0);
    Mixers &mixers = shared.overflow.mixers;
    const int warp = threadIdx.x / WARP_SIZE;
    work_out(k, k, shared.gates[tile_lane() % LOG_TOKENS], 0, mixers);
#pragma unroll 1
    for (int group = warp / 2; group < GDN_HEAD / SIDE; group += WARPS / 2) {
        StateTiles<F32> state = {group * SIDE, warp % 2};
        auto &s_k = shared.overflow.s_k[group];
        state.load(head, slot);
        state.multiply(&k, s_k);
        __syncthreads();
        state.update(mixers, surprise(mixers, s_k[0], load_transposed(shared.v, group * SIDE)), k);
        state.store(head, slot);
    }
    __syncthreads();
}

DEVICE void multiply_keys(Shared &shared) {
    const int warp = threadIdx.x / WARP_SIZE, left = warp / 2, right = warp % 2;
    if (left < 3)
        multiply_vectors(shared.sixteen(warp == 1 ? 2 : left),
                         shared.sixteen(warp == 1 ? 2 : right), shared.back.dots[left][right]);
    __syncthreads();
}

// A warp leaves token t's x' in shared memory, and its sum of c v as the start of its o. Lane j
// keeps k_j . x up to date, so that no step has a sum over the lanes. x lacks the factor `gain`.
DEVICE void go_back(Step step, int t, float scale, Shared &shared) {
    constexpr int OWN_PAIRS = GDN_HEAD / 2 / WARP_SIZE;
    struct alignas(4 * OWN_PAIRS) Codes {
        uint32_t pair[OWN_PAIRS];
    };
    const auto own = [](const uint16_t *vector) {
        return reinterpret_cast<const Codes *>(vector)[tile_lane()];
    };
    const int j = tile_lane() % QUERIES;
    const float k_scale = rsqrtf(shared.dot(j, j) + L2_NORM_EPS), beta = shared.gates[j].y;
    float k_dot_x = shared.dot(QUERIES + t, j);
    float gain = scale * rsqrtf(shared.dot(t, SIDE + t) + L2_NORM_EPS);
    float2 x[OWN_PAIRS], sum[OWN_PAIRS] = {};
#pragma unroll
    for (int p = 0; p < OWN_PAIRS; p++)
        x[p] = unpack_pair<bf16>(own(shared.keys[QUERIES + t]).pair[p]);
#pragma unroll 1
    for (int entry = NEW + t; entry >= 0; entry = (entry == NEW ? step.kept() : entry) - 1) {
        const Codes keys = own(shared.keys[entry]), values = own(shared.v[entry]);
        const float overlap = shared.dot(entry, j), decay = shared.gates[entry].x;
        const float c = beta * k_scale * k_dot_x;
        const float of_k = -lane_read(c * k_scale, entry), of_v = gain * lane_read(c, entry);
        k_dot_x = fmaf(of_k, overlap, k_dot_x);
        gain *= decay;
#pragma unroll
        for (int p = 0; p < OWN_PAIRS; p++) {
            const float2 k = unpack_pair<bf16>(keys.pair[p]), v = unpack_pair<bf16>(values.pair[p]);
            x[p] = {fmaf(of_k, k.x, x[p].x), fmaf(of_k, k.y, x[p].y)};
            sum[p] = {fmaf(of_v, v.x, sum[p].x), fmaf(of_v, v.y, sum[p].y)};
        }
    }
#pragma unroll
    for (int p = 0; p < OWN_PAIRS; p++) {
        const int column = 2 * (OWN_PAIRS * tile_lane() + p);
        reinterpret_cast<float2 &>(shared.back.x[t].value[column]) = {gain * x[p].x, gain * x[p].y};
        reinterpret_cast<float2 &>(shared.back.o[t].value[column]) = sum[p];
    }
}

template <bool F32> DEVICE void prefetch_state(const Head &head, int slot) {
    constexpr int ROW_BYTES = GDN_HEAD * (F32 ? 4 : 2), ROWS = 16;
    const int row = threadIdx.x / WARP_SIZE * ROWS;
    if (tile_lane() == 0 && head.call.state.stride[2] == ROW_BYTES)
        bulk_prefetch_l2(head.line(head.call.state, slot, row), ROWS * ROW_BYTES);
}

// Small loads would queue behind the states of all blocks. So each block fetches them to the L2 for
// the one that will take its place, whose step is likely like its own.
DEVICE void prefetch_for_successor(const Head &head, Step step) {
    const Decode &call = head.call;
    const int request = blockIdx.y + call.resident_requests, t = own_token();
    if (request >= call.batch.batch) return;
    const int slot = load_index(call.batch.state_indices, request, 0);
    if (slot < 0 || slot >= call.batch.slots) return;
    const auto prefetch = [](const uint16_t *vector) { prefetch_l2(vector + own_column()); };
    if (t == 0) prefetch(head.log_row(slot, LOG_NOTES));
    if (t < step.entries) {
        prefetch(head.log_row(slot, LOG_K + t));
        prefetch(head.log_row(slot, LOG_V + t));
    }
    const int token = step.first + call.resident_requests * step.count + t;
    if (t < step.count && token < call.batch.tokens) {
#pragma unroll
        for (int part = 0; part < 3; part++)
            prefetch(head.row(call.qkv, token) + head.channel(part));
        prefetch(head.vector(call.gate, token));
        prefetch_l2(head.row(call.a, token) + head.value);
        prefetch_l2(head.row(call.b, token) + head.value);
    }
}

// o += S x', for each token.
template <bool F32> DEVICE void use_state(const Head &head, Step step, Shared &shared) {
    constexpr int STEP = THREADS / ROW_LANES, ROWS = GDN_HEAD / 2 / STEP;
    static_assert(ROWS == 1 || STEP == ROW_STEP);
#pragma unroll 1
    for (Rows<F32, ROWS> rows; rows.first < GDN_HEAD; rows.first += GDN_HEAD / 2) {
        rows.load(head, step.slot);
        if (rows.first == 0) __syncthreads();
        if (rows.first > 0) prefetch_for_successor(head, step);
        rows.widen(head);
#pragma unroll 1
        for (int t = 0; t < step.count; t++) {
            float sums[ROWS];
            rows.multiply(shared.back.x[t], sums);
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                if (threadIdx.x % ROW_LANES == 0) shared.back.o[t].value[rows.row(i)] += sums[i];
        }
    }
}

template <bool F32> DEVICE void run(const Head &head, Step step, Shared &shared) {
    const Decode &call = head.call;
    gather(head, step, shared);
    if (step.overflows()) take_in<F32>(head, step.slot, shared);
    multiply_keys(shared);
#pragma unroll 1
    for (int t = threadIdx.x / WARP_SIZE; t < step.count; t += WARPS)
        go_back(step, t, call.scale, shared);
    use_state<F32>(head, step, shared);
    __syncthreads();

    if (!warp_has(step.count)) return;
    const int t = own_token();
    const auto &o = reinterpret_cast<const Octet &>(shared.back.o[t].value[own_column()]);
    const uint4 out =
        gated_norm(call, o.pack<bf16>(), own_piece(shared.output_gates[t]), shared.weights.value);
    if (t < step.count) own_piece(head.vector(call.out, step.first + t)) = out;
}

template <bool F32>
__global__ void __launch_bounds__(THREADS, OWN_BLOCKS)
    decode_logged(const __grid_constant__ Decode parameters) {
    Shared &shared = *reinterpret_cast<Shared *>(dynamic_shared());
    const Decode &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    const Head head(call, blockIdx.x);
    start_next_grid();
    if (!call.early.state) wait_for_previous_grid();
    const RawFloat weight =
        RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, threadIdx.x % GDN_HEAD);
    Task &task = agree_on_task(call.batch, index);
    const Request &request = task.request;
    const LogLength length(head, request);
    if (request.live) prefetch_state<F32>(head, request.source);
    if (threadIdx.x < GDN_HEAD)
        shared.weights.value[threadIdx.x] = weight.widen(call.norm_weight.dtype);
    const int entries = length.share(head, index, task);
    const bool live = request.live && entries >= 0;

    wait_for_previous_grid();
    finish_idle(head, index, task, live);
    if (!live) return;
    const auto take_step = [&](int done, int on_log) {
        const int count = min(request.count - done, int{LOG_TOKENS});
        uint32_t value = head.value;
        if (OWN_BLOCKS < BLOCKS) pin(value); // or sm_100 keeps its addresses, and spills
        run<F32>(OWN_BLOCKS < BLOCKS ? Head(call, value) : head,
                 {request.source, on_log, request.first + done, count}, shared);
    };
    // In the rare loop, all that is the same for each step is held in registers, and spills.
    take_step(0, entries);
#pragma unroll 1
    for (int done = LOG_TOKENS; done < request.count; done += LOG_TOKENS) {
        __syncthreads();
        take_step(done, LOG_TOKENS);
    }
}

} // namespace gdn::logged

#endif
