// gdn_decode. Grid: (value heads, requests). A block holds one head's 128 x 128 state in registers:
//
//   thread  eight neighbouring columns of rows tid / 16, + 32, ... It issues all their loads first,
//           and takes them through the tokens in fp32, storing after each.
//   wave t  prepares token t in LDS while the state is in flight, two values a lane, and at the end
//           writes that token's output.
//
// Each wave reads the indices for itself, to start its loads early, and may see other values than
// its neighbour if a client changes them. So all stores follow wave 0's reading, and a block runs
// only the tokens that all its waves saw: what an earlier kernel left in LDS reaches no tensor.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/gdn_math.cuh"
#include "kernels/gpu/gdn_requests.cuh"

namespace gdn {
namespace {

using bf16 = __nv_bfloat16;

constexpr int THREADS = MAX_REQUEST_TOKENS * WARP_SIZE;
constexpr int ROW_LANES = GDN_HEAD / 8, ROW_STEP = THREADS / ROW_LANES, ROWS = GDN_HEAD / ROW_STEP;

struct alignas(16) Token {
    float q[GDN_HEAD], k[GDN_HEAD]; // normalised
    float v[GDN_HEAD], o[GDN_HEAD];
    float decay, beta, k_dot_q;
    int destination;
};

struct Shared {
    Token tokens[MAX_REQUEST_TOKENS];
    int first;                      // of the tokens to run
    int counts[MAX_REQUEST_TOKENS]; // as each wave saw it
};

DEVICE int this_head() { return blockIdx.x; }

// Lanes check each other's slots, so they must agree on the rest.
DEVICE Entries load_agreed_entries(const Batch &batch, int request) {
    Entries entries = load_entries(batch, request);
    entries.first = lane_read(entries.first, 0);
    entries.end = lane_read(entries.end, 0);
    entries.accepted = lane_read(entries.accepted, 0);
    return entries;
}

// This lane's two values in a [T, HV, 128] tensor.
DEVICE uint32_t *lane_pair(const operand &tensor, int token) {
    char *row = tensor.data + token * tensor.stride[0] + this_head() * tensor.stride[1];
    return reinterpret_cast<uint32_t *>(row) + this_lane();
}

DEVICE float dot_of_heads(float2 a, float2 b) {
    const float sum = sum_of_16_lanes(fmaf(a.x, b.x, a.y * b.y));
    const float half = sum + lane_xor(sum, 16);
    return half + lane_xor(half, 32);
}

DEVICE void put_pair(float (&values)[GDN_HEAD], float2 pair, float factor) {
    values[2 * this_lane()] = pair.x * factor;
    values[2 * this_lane() + 1] = pair.y * factor;
}

// Gives this lane's part of norm_weight * activation(gate).
DEVICE float2 prepare_token(const gdn_decode_args &args, int number, Token &token) {
    const gdn_decode_shape &shape = args.shape;
    const int head = this_head(), key_head = head / (shape.value_heads / shape.key_heads);
    const char *qkv = args.mixed_qkv.data + number * args.mixed_qkv.stride[0] + 4 * this_lane();
    const auto load_head = [&](int index) {
        return unpack_pair<bf16>(load_once<uint32_t>(qkv + 2 * GDN_HEAD * index));
    };
    const auto load_value = [](const operand &tensor, int64_t offset, int index) {
        return RawFloat::load(tensor.dtype, tensor.data + offset, index).widen(tensor.dtype);
    };
    const float2 q = load_head(key_head), k = load_head(shape.key_heads + key_head);
    const float2 v = load_head(2 * shape.key_heads + head);
    const float2 gate = unpack_pair<bf16>(*lane_pair(args.output_gate, number));
    const float a = load_value(args.a, number * args.a.stride[0], head);
    const float b = load_value(args.b, number * args.b.stride[0], head);
    const float a_log = load_value(args.a_log, 0, head),
                dt_bias = load_value(args.dt_bias, 0, head);
    const float2 weight = {load_value(args.norm_weight, 0, 2 * this_lane()),
                           load_value(args.norm_weight, 0, 2 * this_lane() + 1)};

    const float q_scale = fast_rsqrt(dot_of_heads(q, q) + L2_NORM_EPS) * args.scale;
    const float k_scale = fast_rsqrt(dot_of_heads(k, k) + L2_NORM_EPS);
    put_pair(token.q, q, q_scale);
    put_pair(token.k, k, k_scale);
    put_pair(token.v, v, 1);
    token.k_dot_q = dot_of_heads(k, q) * q_scale * k_scale;
    token.decay = decay(a_log, a + dt_bias);
    token.beta = sigmoid(b);
    return {weight.x * activate(shape.activation, gate.x),
            weight.y * activate(shape.activation, gate.y)};
}

// The gated RMS norm of o.
DEVICE uint32_t finish_token(const Token &token, float2 gain, float norm_eps) {
    const float *own = &token.o[2 * this_lane()];
    const float2 o = unpack_pair<bf16>(pack_pair<bf16>(own[0], own[1]));
    const float scale = fast_rsqrt(dot_of_heads(o, o) / GDN_HEAD + norm_eps);
    return pack_pair<bf16>(o.x * scale * gain.x, o.y * scale * gain.y);
}

// A thread's part of the state, which is f32 or bf16 in memory.
template <bool F32> class Rows {
  public:
    DEVICE void load(const operand &state, int slot) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const Stored stored = *address(state, slot, i);
            if constexpr (F32)
                rows[i] = bit_cast<Octet>(stored);
            else
                rows[i] = Octet::unpack<bf16>(stored.words[0]);
        }
    }

    DEVICE void store(const operand &state, int slot) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            if constexpr (F32)
                *address(state, slot, i) = bit_cast<Stored>(rows[i]);
            else
                *address(state, slot, i) = {{rows[i].template pack<bf16>()}};
        }
    }

    // With S the state before the step, o = decay * (S q) + delta * (k . q).
    DEVICE void advance(Token &token) {
        Octet q, k;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            q.value[j] = token.q[first_column() + j];
            k.value[j] = token.k[first_column() + j];
        }
        const float kept = token.decay, beta = token.beta, k_dot_q = token.k_dot_q;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const float delta = beta * (token.v[row_number(i)] - kept * dot_of_row(rows[i], k));
            const float o = kept * dot_of_row(rows[i], q) + delta * k_dot_q;
            if (first_column() == 0) token.o[row_number(i)] = o;
#pragma unroll
            for (int j = 0; j < 8; j++)
                rows[i].value[j] = fmaf(delta, k.value[j], rows[i].value[j] * kept);
        }
    }

  private:
    struct Stored {
        uint4 words[F32 ? 2 : 1];
    };

    Octet rows[ROWS] = {};

    static DEVICE int first_column() { return threadIdx.x % ROW_LANES * 8; }
    static DEVICE int row_number(int i) { return threadIdx.x / ROW_LANES + i * ROW_STEP; }

    static DEVICE Stored *address(const operand &state, int slot, int i) {
        char *row = state.data + slot * state.stride[0] + this_head() * state.stride[1] +
                    row_number(i) * state.stride[2];
        return reinterpret_cast<Stored *>(row) + first_column() / 8;
    }

    static DEVICE float dot_of_row(const Octet &a, const Octet &b) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < 8; j++) sum = fmaf(a.value[j], b.value[j], sum);
        return sum_of_16_lanes(sum);
    }
};

template <bool F32>
__global__ void __launch_bounds__(THREADS) decode(const gdn_decode_args args, const Batch batch) {
    auto &shared = *reinterpret_cast<Shared *>(dynamic_lds());
    Token &own_token = shared.tokens[this_wave()];
    const int index = blockIdx.y;
    const Entries entries = load_agreed_entries(batch, index);
    const bool sees_bad = sees_bad_cu_seqlens(batch);
    const Request request = check_request<false>(batch, entries);

    Rows<F32> rows;
    float2 gain = {};
    if (request.live) rows.load(args.state, request.source);
    if (request.live && this_wave() < request.count)
        gain = prepare_token(args, request.first + this_wave(), own_token);
    if (threadIdx.x < MAX_REQUEST_TOKENS)
        shared.tokens[threadIdx.x].destination = request.destination;
    if (threadIdx.x == 0) shared.first = request.first;
    shared.counts[this_wave()] = request.live ? request.count : 0;
    const bool bad = __syncthreads_or(sees_bad);
    int count = bad ? 0 : MAX_REQUEST_TOKENS;
#pragma unroll
    for (int seen : shared.counts) count = min(count, seen);

#pragma unroll 1
    for (int t = 0; t < count; t++) {
        const int slot = shared.tokens[t].destination;
        rows.advance(shared.tokens[t]);
        if (slot >= 0) rows.store(args.state, slot);
    }
    __syncthreads();

    if (this_wave() < count)
        *lane_pair(args.out, shared.first + this_wave()) =
            finish_token(own_token, gain, args.norm_eps);
    if (this_wave() > 0) return;
    if (!bad) report_offence(batch, index, request);
    for_each_idle_token(batch, index, entries, request, bad,
                        [&](int token) { *lane_pair(args.out, token) = 0; });
}

auto kernel_for(const gdn_decode_shape &shape) {
    return shape.state_dtype == DCD_F32 ? decode<true> : decode<false>;
}

dcd_code plan(const device_info *device, const op_shape *shape, op_plan *plan, dcd_error *error) {
    TRY(prepare_kernel(kernel_for(shape->gdn_decode), device, error));
    return plan_batch(device, shape->gdn_decode.batch, plan, error);
}

dcd_code launch(const op_plan *, const op_args *all, const op_context *context, dcd_error *error) {
    const gdn_decode_args &args = all->gdn_decode;
    Batch batch;
    TRY(start_batch(args.requests, context, &batch, error));
    const dim3 grid(args.shape.value_heads, args.shape.batch);
    return launch_kernel(kernel_for(args.shape), {grid, THREADS, sizeof(Shared)}, context->stream,
                         error, args, batch);
}

} // namespace
} // namespace gdn

VENDOR_KERNEL(gdn_decode, gdn::plan, gdn::launch);
