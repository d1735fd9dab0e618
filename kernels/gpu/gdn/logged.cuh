// gdn_decode with tokens that stay in a log. Grid: (HV, requests). The state is laid out as in
// rows.cuh, and the tokens as in pieces.cuh.
//
// A step is S' = d S (I - beta k k^T) + beta v k^T, so S' x = S x' + c v, where c = beta (k . x)
// and x' = d (x - c k). A token's q goes back in this way through itself and all the tokens before
// it, while the state is still on its way. One product with the state in memory then completes its
// o. Only when the log overflows does the state itself go forwards through the entries.
//
// In shared memory the log's entries end at index 16, where the new tokens begin.
#ifndef DECODED_KERNELS_GPU_GDN_LOGGED_CUH
#define DECODED_KERNELS_GPU_GDN_LOGGED_CUH

#include "kernels/gpu/gdn/pieces.cuh"
#include "kernels/gpu/gdn/rows.cuh"

namespace gdn::logged {

constexpr int NEW = LOG_TOKENS, ENTRIES = 2 * LOG_TOKENS, WARP_TOKENS = WARP_SIZE / PIECES;

struct Shared {
    Vector k[ENTRIES]; // normalised. In the end, k[t] holds the product for token t
    uint16_t v[ENTRIES][GDN_HEAD];
    Vector x[LOG_TOKENS];
    Vector weights;
    float2 gates[ENTRIES]; // decay and beta
};

// Up to 16 tokens of a request, on a log of `entries`.
struct Step {
    int slot, entries, first, count;

    DEVICE bool overflows() const { return entries + count > LOG_TOKENS; }
    DEVICE int kept() const { return overflows() ? 0 : entries; }
};

// Whether some of this warp's threads have one of the first `count` tokens.
DEVICE bool warp_has(int count) { return own_token() / WARP_TOKENS * WARP_TOKENS < count; }

DEVICE Octet normalised(uint4 codes, float scale) {
    Octet octet = Octet::unpack<bf16>(codes);
    const float factor = rsqrtf(dot(octet, octet) + L2_NORM_EPS) * scale;
#pragma unroll
    for (float &value : octet.value) value *= factor;
    return octet;
}

DEVICE Octet piece_of(const Vector &vector) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 8; i++) octet.value[i] = vector.value[own_column() + i];
    return octet;
}
DEVICE void put_piece(Vector &vector, const Octet &octet) {
#pragma unroll
    for (int i = 0; i < 8; i++) vector.value[own_column() + i] = octet.value[i];
}

// Brings the entries and the tokens to shared memory, and then adds the tokens to the log. The last
// 32 threads see to a and b. Gives the thread's piece of q.
DEVICE uint4 gather(const Head &head, const Decay &decay, Step step, Shared &shared) {
    const Decode &call = head.call;
    const int t = own_token(), index = threadIdx.x - (ROW_THREADS - ENTRIES);
    uint16_t *notes = head.log_row(step.slot, LOG_NOTES);
    uint4 old_k = {}, old_v = {}, q = {}, k = {}, v = {};
    uint16_t a = 0, b = 0;
    if (t < step.entries) {
        old_k = load_piece(head.log_row(step.slot, LOG_K + t));
        old_v = load_piece(head.log_row(step.slot, LOG_V + t));
    }
    if (t < step.count) {
        const uint16_t *qkv = head.row(call.qkv, step.first + t);
        q = load_piece(qkv + head.channel(0));
        k = load_piece(qkv + head.channel(1));
        v = load_piece(qkv + head.channel(2));
    }
    const bool is_new = index >= NEW && index < NEW + step.count;
    if (is_new || (index < NEW && index >= NEW - step.entries)) {
        const uint16_t *note = notes + step.entries + index - NEW;
        const int token = step.first + index - NEW;
        a = load_once<uint16_t>(is_new ? head.row(call.a, token) + head.value : note + LOG_A);
        b = load_once<uint16_t>(is_new ? head.row(call.b, token) + head.value : note + LOG_B);
    }

    const auto share = [&](int count, int entry, uint4 key, uint4 value) {
        if (!warp_has(count)) return;
        const Octet unit = normalised(key, 1);
        if (t >= count) return;
        put_piece(shared.k[entry], unit);
        own_piece(shared.v[entry]) = value;
    };
    share(step.entries, NEW - step.entries + t, old_k, old_v);
    share(step.count, NEW + t, k, v);
    if (index >= 0) shared.gates[index] = {decay.of(call, a), sigmoid(bf16_to_float(b))};
    __syncthreads();

    if (t < step.count) {
        own_piece(head.log_row(step.slot, LOG_K + step.kept() + t)) = k;
        own_piece(head.log_row(step.slot, LOG_V + step.kept() + t)) = v;
    }
    if (is_new) {
        notes[LOG_A + step.kept() + index - NEW] = a;
        notes[LOG_B + step.kept() + index - NEW] = b;
    }
    if (index == NEW)
        head.counts(step.slot) = log_counts(step.kept(), step.count, call.batch.drafts);
    return q;
}

// Leaves the token's x' in shared memory, and gives its sum of c v.
DEVICE Octet go_back(Step step, Octet x, Shared &shared) {
    const int t = own_token();
    const int newest = min(t | (WARP_TOKENS - 1), step.count - 1); // of the warp's tokens
    Octet sum = {};
#ifdef __NVCC__ // clang cannot unroll part of a loop that exchanges values between lanes
#pragma unroll 2
#endif
    for (int entry = NEW + newest; entry >= NEW - step.kept(); entry--) {
        const Octet k = piece_of(shared.k[entry]);
        const Octet v = Octet::unpack<bf16>(own_piece(shared.v[entry]));
        const float2 gates = shared.gates[entry];
        const float c = gates.y * dot(k, x);
        if (entry > NEW + t) continue;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x.value[i] = gates.x * fmaf(-c, k.value[i], x.value[i]);
            sum.value[i] = fmaf(c, v.value[i], sum.value[i]);
        }
    }
    put_piece(shared.x[t], x);
    return sum;
}

template <bool F32> DEVICE void take_in(Step step, const Shared &shared, Rows<F32> &rows) {
    constexpr int ROWS = GDN_HEAD / ROW_STEP;
#pragma unroll 1
    for (int entry = NEW - step.entries; entry < NEW; entry++) {
        const float2 gates = shared.gates[entry];
        float u[ROWS];
        rows.multiply(shared.k[entry], u);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            u[i] = gates.y * (bf16_to_float(shared.v[entry][rows.row(i)]) - gates.x * u[i]);
        rows.update(gates.x, u, shared.k[entry]);
    }
}

template <bool F32>
DEVICE void run(const Head &head, const Decay &decay, Step step, bool first, Shared &shared,
                Rows<F32> &rows) {
    const Decode &call = head.call;
    const int t = own_token();
    const uint4 q = gather(head, decay, step, shared);
    uint4 gates = {};
    Octet o = {};
    if (t < step.count) gates = load_piece(head.vector(call.gate, step.first + t));
    if (warp_has(step.count)) o = go_back(step, normalised(q, call.scale), shared);
    if (first) rows.widen(head);
    if (step.overflows()) {
        take_in(step, shared, rows);
        rows.store(head, step.slot);
    }
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token < step.count; token++) {
        float sums[GDN_HEAD / ROW_STEP];
        rows.multiply(shared.x[token], sums);
#pragma unroll
        for (int i = 0; i < GDN_HEAD / ROW_STEP; i++)
            if (threadIdx.x % ROW_LANES == 0) shared.k[token].value[rows.row(i)] = sums[i];
    }
    __syncthreads();

    if (!warp_has(step.count)) return;
    const Octet products = piece_of(shared.k[min(t, step.count - 1)]);
#pragma unroll
    for (int i = 0; i < 8; i++) o.value[i] += products.value[i];
    const uint4 out = gated_norm(call, o.pack<bf16>(), gates, shared.weights.value);
    if (t < step.count) own_piece(head.vector(call.out, step.first + t)) = out;
}

template <bool F32>
__global__ void __launch_bounds__(ROW_THREADS, 2)
    decode_logged(const __grid_constant__ Decode parameters) {
    __shared__ Shared shared;
    const Decode &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    const Head head(call, blockIdx.x);
    start_next_grid();
    if (!call.early_state) wait_for_previous_grid();
    const Decay decay(head);
    const RawFloat weight =
        RawFloat::load(call.norm_weight.dtype, call.norm_weight.data, threadIdx.x % GDN_HEAD);
    Task &task = agree_on_task(call.batch, index);
    const Request &request = task.request;
    const LogLength length(head, request);
    Rows<F32> rows;
    if (request.live) rows.load(head, request.source);
    if (threadIdx.x < GDN_HEAD)
        shared.weights.value[threadIdx.x] = weight.widen(call.norm_weight.dtype);
#ifdef AHEAD
    if (const int ahead = index + AHEAD; ahead < call.batch.batch && threadIdx.x >= 64) {
        const int slot = load_index(call.batch.state_indices, ahead, 0), n = threadIdx.x - 128;
        if (slot >= 0 && slot < call.batch.slots) {
            if (n >= 0 && STATE_AHEAD) bulk_prefetch_l2(head.line(call.state, slot, n), 512);
            if (n == -1) prefetch_l2(head.log_row(slot, LOG_NOTES));
        }
    }
#endif
    int entries = length.share(head, index, task);
    const bool live = request.live && entries >= 0;

    wait_for_previous_grid();
#pragma unroll 1
    for (int done = 0; live && done < request.count; done += LOG_TOKENS) {
        if (done > 0) __syncthreads();
        const Step step = {request.source, entries, request.first + done,
                           min(request.count - done, int{LOG_TOKENS})};
        run(head, decay, step, done == 0, shared, rows);
        entries = LOG_TOKENS;
    }
    finish_idle(head, index, task, live);
}

} // namespace gdn::logged

#endif
