// gdn_decode with a slot for each of up to 8 drafts; docs/kernels/gdn.md says why it has this
// shape.
//
// One (request, value head) is a 128 x 128 state whose rows are independent. Who holds what:
//
//   block    SPLIT blocks share the head, as a cluster where the chip has those. Block `rank` takes
//            128 / SPLIT consecutive rows.
//   row      LANES neighbouring lanes; lane l holds the row's 16-byte vectors l, l + LANES, ...
//   thread   rows tid / LANES, + threads / LANES, ... It issues all their loads at once, and takes
//            GROUP of them at a time through all tokens in fp32, storing after each token.
//   warp t   prepares token t in shared memory while the state is in flight, four values a lane,
//            and at the end, in block 0, writes that token's output.
//
// Each warp reads the indices for itself, to start its loads early, and may see other values than
// its neighbour if a client changes them. So all stores follow warp 0's reading, and a block
// runs only the tokens that all its warps saw. Block 0 takes no row that was not sent. What
// an earlier kernel left in registers or shared memory thus reaches no tensor.
#ifndef DECODED_KERNELS_CUDA_GDN_KERNEL_CUH
#define DECODED_KERNELS_CUDA_GDN_KERNEL_CUH

#include "kernels/cuda/gdn/outputs.cuh"

namespace gdn::slots {

// ---- Four values ----

template <class Half = bf16> DEVICE float4 widen(uint2 words) {
    const float2 low = unpack_pair<Half>(words.x), high = unpack_pair<Half>(words.y);
    return {low.x, low.y, high.x, high.y};
}
template <class Half = bf16> DEVICE uint2 narrow(float4 v) {
    return {pack_pair<Half>(v.x, v.y), pack_pair<Half>(v.z, v.w)};
}
DEVICE float4 as_floats(uint4 v) {
    return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}
DEVICE uint4 as_words(float4 v) {
    return {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
}
DEVICE float dot(float4 a, float4 b, float sum = 0) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 times(float4 v, float s) { return times(v, {s, s, s, s}); }
DEVICE float4 add_scaled(float4 base, float s, float4 v) {
    return {fmaf(s, v.x, base.x), fmaf(s, v.y, base.y), fmaf(s, v.z, base.z), fmaf(s, v.w, base.w)};
}

// ---- Tokens ----

// What all tokens of a head have in common, as a lane loaded it.
struct HeadInputs {
    RawFloat a_log, dt_bias;
    uint4 norm_weight;

    DEVICE void load(const Decode &call, const Head &head) {
        const int lane = threadIdx.x % WARP_SIZE;
        a_log = RawFloat::load(call.a_log.dtype, call.a_log.data, head.value);
        dt_bias = RawFloat::load(call.dt_bias.dtype, call.dt_bias.data, head.value);
        if (call.norm_weight.dtype == DCD_F32) {
            norm_weight = load_once<uint4>(call.norm_weight.data + 16 * lane);
        } else {
            const uint2 words = load_once<uint2>(call.norm_weight.data + 8 * lane);
            norm_weight = {words.x, words.y, 0, 0};
        }
    }
    DEVICE float4 weights(const Decode &call) const {
        if (call.norm_weight.dtype == DCD_F16) return widen<__half>({norm_weight.x, norm_weight.y});
        return call.norm_weight.dtype == DCD_F32 ? as_floats(norm_weight)
                                                 : widen({norm_weight.x, norm_weight.y});
    }
};

// This lane's four values in a [T, HV, 128] tensor.
DEVICE uint2 *lane_words(const operand &tensor, int token, const Head &head) {
    char *row = tensor.data + token * tensor.stride[0] + head.value * tensor.stride[1];
    return reinterpret_cast<uint2 *>(row) + threadIdx.x % WARP_SIZE;
}

struct TokenInputs {
    uint2 q, k, v, gate;
    uint16_t a, b;

    DEVICE void load(const Decode &call, const Head &head, int token) {
        const auto *qkv =
            reinterpret_cast<const uint2 *>(call.qkv.data + token * call.qkv.stride[0]);
        const auto load_head = [&](int index) {
            return load_once<uint2>(qkv + index * WARP_SIZE + threadIdx.x % WARP_SIZE);
        };
        q = load_head(head.key);
        k = load_head(call.shape.key_heads + head.key);
        v = load_head(2 * call.shape.key_heads + head.value);
        a = load_once<uint16_t>(call.a.data + token * call.a.stride[0] + 2 * head.value);
        b = load_once<uint16_t>(call.b.data + token * call.b.stride[0] + 2 * head.value);
        if (head.rank == 0) gate = load_once<uint2>(lane_words(call.gate, token, head));
    }
};

template <class T>
DEVICE void prepare_token(const Decode &call, const Head &head, const HeadInputs &common,
                          const TokenInputs &in, Token &token) {
    const int lane = threadIdx.x % WARP_SIZE;
    const float4 q = widen(in.q), k = widen(in.k);
    const float q_scale = rsqrtf(lane_sum<WARP_SIZE>(dot(q, q)) + L2_NORM_EPS) * call.scale;
    const float k_scale = rsqrtf(lane_sum<WARP_SIZE>(dot(k, k)) + L2_NORM_EPS);
    const float k_dot_q = lane_sum<WARP_SIZE>(dot(k, q)) * q_scale * k_scale;
    const float step = bf16_to_float(in.a) + common.dt_bias.widen(call.dt_bias.dtype);
    const float kept = decay(common.a_log.widen(call.a_log.dtype), step),
                beta = sigmoid(bf16_to_float(in.b));

    token.q[T::place_of(lane)] = times(q, q_scale);
    token.k[T::place_of(lane)] = times(k, k_scale);
    reinterpret_cast<float4 *>(token.v)[lane] = widen(in.v);
    if (lane == 0) {
        token.decay = kept;
        token.beta = beta;
        token.k_dot_q = k_dot_q;
    }
    if (head.rank != 0) return;
    const float4 gate = widen(in.gate);
    const auto open = [&](float x) { return activate(call.shape.activation, x); };
    token.gain[lane] =
        times(common.weights(call), {open(gate.x), open(gate.y), open(gate.z), open(gate.w)});
}

// The gated RMS norm of o.
DEVICE uint2 finish_token(const Decode &call, const Token &token) {
    const int lane = threadIdx.x % WARP_SIZE;
    const float4 o = widen(narrow(reinterpret_cast<const float4 *>(token.o)[lane]));
    const float mean_square = lane_sum<WARP_SIZE>(dot(o, o)) / GDN_HEAD;
    return narrow(times(times(o, rsqrtf(mean_square + call.norm_eps)), token.gain[lane]));
}

// ---- The state ----

// A thread's part of one row.
template <class T> struct RowPart {
    uint4 vectors[T::VECTORS];

    DEVICE void load(const char *row) {
#pragma unroll
        for (int j = 0; j < T::VECTORS; j++) {
            const uint4 *source = reinterpret_cast<const uint4 *>(row) + j * T::LANES;
            vectors[j] = T::STREAMING ? __ldcs(source) : __ldcg(source);
        }
    }
    DEVICE float4 quad(int j) const {
        if constexpr (T::F32) return as_floats(vectors[j]);
        const uint4 both = vectors[j / 2];
        return widen<typename T::Stored>(j % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y});
    }
};

template <class T> DEVICE void store_row(char *row, const float4 (&quads)[T::QUADS]) {
#pragma unroll
    for (int j = 0; j < T::VECTORS; j++) {
        uint4 vector;
        if constexpr (T::F32) {
            vector = as_words(quads[j]);
        } else {
            const uint2 low = narrow<typename T::Stored>(quads[2 * j]);
            const uint2 high = narrow<typename T::Stored>(quads[2 * j + 1]);
            vector = {low.x, low.y, high.x, high.y};
        }
        uint4 *target = reinterpret_cast<uint4 *>(row) + j * T::LANES;
        if (T::STREAMING)
            __stcs(target, vector);
        else
            __stwb(target, vector);
    }
}

// One token's step for GROUP rows, from `first_row` on. With S the state before the step,
// o = decay * (S q) + delta * (k . q), so both dot products share one round of shuffles.
template <class T>
DEVICE void advance(float4 (&state)[T::GROUP][T::QUADS], int first_row, Token &token,
                    const Outputs<T> &outputs) {
    const float decay = token.decay, beta = token.beta, k_dot_q = token.k_dot_q;
    float4 k[T::QUADS];
    float s_k[T::GROUP] = {}, s_q[T::GROUP] = {}, v[T::GROUP];
#pragma unroll
    for (int j = 0; j < T::QUADS; j++) {
        const float4 q = token.q[T::own_place(j)];
        k[j] = token.k[T::own_place(j)];
#pragma unroll
        for (int i = 0; i < T::GROUP; i++) {
            s_k[i] = dot(state[i][j], k[j], s_k[i]);
            s_q[i] = dot(state[i][j], q, s_q[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < T::GROUP; i++) {
        v[i] = token.v[first_row + i * T::ROW_STEP];
        s_k[i] = lane_sum<T::LANES>(s_k[i]);
        s_q[i] = lane_sum<T::LANES>(s_q[i]);
    }
#pragma unroll
    for (int i = 0; i < T::GROUP; i++) {
        const float delta = beta * (v[i] - decay * s_k[i]);
        if (threadIdx.x % T::LANES == 0)
            outputs.send(token, first_row + i * T::ROW_STEP, decay * s_q[i] + delta * k_dot_q);
#pragma unroll
        for (int j = 0; j < T::QUADS; j++)
            state[i][j] = add_scaled(times(state[i][j], decay), delta, k[j]);
    }
}

// All of a thread's rows.
template <class T> struct Rows {
    int first;
    char *in_slot_0; // the thread's first vector
    RowPart<T> parts[T::ROWS];

    DEVICE Rows(const Decode &call, const Head &head)
        : first(head.rank * T::BLOCK_ROWS + threadIdx.x / T::LANES),
          in_slot_0(call.state.data + head.value * call.state.stride[1] +
                    first * call.state.stride[2] + threadIdx.x % T::LANES * 16) {}

    DEVICE char *address(const Decode &call, unsigned slot, int i) const {
        return in_slot_0 + slot * call.state.stride[0] + i * T::ROW_STEP * call.state.stride[2];
    }

    DEVICE void load(const Decode &call, int slot) {
#pragma unroll
        for (int i = 0; i < T::ROWS; i++) parts[i].load(address(call, slot, i));
    }

    DEVICE void run(const Decode &call, Shared &shared, int count,
                    const Outputs<T> &outputs) const {
#pragma unroll
        for (int group = 0; group < T::ROWS; group += T::GROUP) {
            float4 state[T::GROUP][T::QUADS];
#pragma unroll
            for (int i = 0; i < T::GROUP; i++)
#pragma unroll
                for (int j = 0; j < T::QUADS; j++) state[i][j] = parts[group + i].quad(j);
#pragma unroll 1
            for (int t = 0; t < count; t++) {
                const int slot = shared.tokens[t].destination;
                advance(state, first + group * T::ROW_STEP, shared.tokens[t], outputs);
                if (slot < 0) continue;
#pragma unroll
                for (int i = 0; i < T::GROUP; i++)
                    store_row<T>(address(call, slot, group + i), state[i]);
            }
        }
    }
};

// One warp's rare work. It reads the indices again, which keeps them out of the others' registers.
DEVICE void finish_idle_tokens(const Decode &call, const Head &head, bool bad_cu_seqlens) {
    const int index = blockIdx.z;
    const Entries entries = load_entries(call.batch, index);
    const Request request = check_request(call.batch, entries, true);
    if (!bad_cu_seqlens) report_offence(call.batch, index, request, call.batch.fault);
    for_each_idle_token(call.batch, index, entries, request, bad_cu_seqlens, [&](int token) {
        *lane_words(call.out, token, head) = {0, 0};
    });
}

// Grid: (SPLIT * HV / H, H, requests).
template <class T>
__global__ void __launch_bounds__(T::THREADS, blocks_per_sm(T::BLOCKS_PER_SM,
                                                            divide_up(3 * T::BLOCKS_PER_SM, 4)))
    decode(const __grid_constant__ Decode call) {
    __shared__ Shared shared;
    const int index = blockIdx.z;
    const Head head = {
        static_cast<int>(blockIdx.y),
        static_cast<int>(blockIdx.y * (gridDim.x / T::SPLIT) + blockIdx.x / T::SPLIT),
        static_cast<int>(T::MAILS ? T::SPLIT - 1 - blockIdx.x % T::SPLIT : blockIdx.x % T::SPLIT)};
    const Outputs<T> outputs(call, head, shared);

    outputs.open();
    if (!call.early.weights) wait_for_previous_grid();
    HeadInputs common;
    common.load(call, head);
    wait_for_previous_grid();
    start_next_grid(); // any sooner, and a chain of these small blocks crowds onto a few SMs

    // The first round trip to memory: the indices.
    const Entries entries = load_entries(call.batch, index);
    const bool sees_bad = sees_bad_cu_seqlens(call.batch, call.batch.fault);
    const Request request = check_request(call.batch, entries, true);
    const bool has_idle_tokens =
        !request.live || entries.batch_first != 0 || entries.batch_end != call.batch.tokens;

    // The second: everything else.
    Rows<T> rows(call, head);
    if (request.live) {
        TokenInputs inputs[T::WARP_TOKENS];
        for_each_own_token<T>(request.count,
                              [&](int i, int t) { inputs[i].load(call, head, request.first + t); });
        rows.load(call, request.source);
        for_each_own_token<T>(request.count, [&](int i, int t) {
            prepare_token<T>(call, head, common, inputs[i], shared.tokens[t]);
        });
    }
    if (threadIdx.x < MOST_TOKENS) shared.tokens[threadIdx.x].destination = request.destination;
    if (threadIdx.x == 0) shared.first = request.first;
    shared.warp_counts[threadIdx.x / WARP_SIZE] = request.live ? request.count : 0;
    const bool bad = __syncthreads_or(sees_bad);
    const int count = bad ? 0 : least<T::WARPS>(shared.warp_counts);

    outputs.announce(head.rank, count);
    rows.run(call, shared, count, outputs);

    if (head.rank != 0) return;
    for_each_own_token<T>(outputs.await(count), [&](int, int t) {
        *lane_words(call.out, shared.first + t, head) = finish_token(call, shared.tokens[t]);
    });
    if ((bad || has_idle_tokens) && threadIdx.x < WARP_SIZE) finish_idle_tokens(call, head, bad);
}

} // namespace gdn::slots

#endif
