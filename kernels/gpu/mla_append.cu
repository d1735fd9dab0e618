// mla_append. A token's first block takes its row, and thread i the values 8 i to 8 i + 7, so an
// mxfp4 block is 4 neighbouring lanes and an fp8_ds tile 16. Threads past the row hold zeros and
// store nothing. In its other blocks, a thread turns one pair of q_rope.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rope.cuh"
#include "kernels/gpu/untyped_fp8.h"
#include "kernels/gpu/wait.cuh"

namespace mla_append {

constexpr int OCTETS = MLA_KEY / 8, LATENT_OCTETS = MLA_VALUE / 8, THREADS = 128;
constexpr int PAIRS = MLA_ROPE / 2;

struct Call : mla_append_args {
    bool early; // the slots, the norm's weight and the rotation may be read before the wait
    uint64_t *fault;
};

template <class Word> DEVICE void store(char *words, int index, Word word) {
    if (threadIdx.x < OCTETS) reinterpret_cast<Word *>(words)[index] = word;
}

DEVICE void write_mxfp4(const Octet &octet, char *row, char *scales) {
    constexpr int LANES = 32 / 8;
    // Adding a quarter of the mantissa carries into the exponent from 1.75 up. e2m1's largest
    // exponent is 2, and e8m0 has the bias of f32.
    const uint32_t largest = __float_as_uint(lane_max<LANES>(octet.largest_magnitude()));
    const int exponent = max(static_cast<int>((largest + 0x200000) >> 23) - 2, 0);
    const uint8_t code = lane_max<LANES>(octet.has_nan()) > 0 ? 0xFF : exponent;
    store(row, threadIdx.x, octet.divided_by(e8m0_to_float(code)).pack_e2m1());
    if (threadIdx.x % LANES == 0) store(scales, threadIdx.x / LANES, code);
}

DEVICE void write_fp8_ds(const Octet &octet, char *row) {
    constexpr int LANES = 128 / 8;
    constexpr int SCALES_AT = MLA_VALUE, ROPE_AT = SCALES_AT + 4 * sizeof(float);
    const float least = fmaxf(lane_max<LANES>(octet.largest_magnitude()) / E4M3_MAX, 1e-4f);
    // Any mantissa bit carries into the exponent, which rounds up to a power of two.
    const float scale = __uint_as_float((__float_as_uint(least) + 0x7FFFFF) & 0x7F800000);
    if (threadIdx.x >= LATENT_OCTETS) {
        store(row + ROPE_AT, threadIdx.x - LATENT_OCTETS, octet.pack<__nv_bfloat16>());
        return;
    }
    store(row, threadIdx.x, octet.divided_by(scale).pack_e4m3());
    if (threadIdx.x % LANES == 0) store(row + SCALES_AT, threadIdx.x / LANES, scale);
}

DEVICE void turn_queries(const Call &call) {
    const int item = (blockIdx.y - 1) * THREADS + threadIdx.x, pair = item % PAIRS;
    const float2 turn = turn_of(call.rotation, blockIdx.x, pair);
    wait_for_previous_grid();
    if (item / PAIRS < call.heads)
        turn_pair(call.rotation, turn, call.q_rope, call.q_out, blockIdx.x, item / PAIRS, pair);
}

// Waits for the previous kernel, and gives the thread's values: normed, turned and rounded again.
DEVICE Octet prepare_row(const Call &call, char *&target) {
    __shared__ float2 turns[PAIRS];
    __shared__ Octet rope_part[OCTETS - LATENT_OCTETS];
    __shared__ float squares[LATENT_OCTETS / WARP_SIZE];
    const int token = blockIdx.x, thread = threadIdx.x;
    const dcd_dtype dtype = call.shape.rows_dtype;
    const bool normed = thread < LATENT_OCTETS && call.norm_weight.dtype != DCD_NO_DTYPE;
    const bool in_rope = thread >= LATENT_OCTETS && thread < OCTETS;
    NormWeights weights = {};
    if (normed) weights.load(call.norm_weight, 8 * thread);
    if (thread < call.rotation.pairs) turns[thread] = turn_of(call.rotation, token, thread);
    const char *source = call.rows.data + token * call.rows.stride[0] + 16 * thread;
    wait_with_addresses(source, target);

    Octet octet = Octet::unpack(dtype, thread < OCTETS ? load_once<uint4>(source) : uint4{});
    const float of_warp = lane_sum<WARP_SIZE>(sum_of_squares(octet));
    if (thread < LATENT_OCTETS && thread % WARP_SIZE == 0) squares[thread / WARP_SIZE] = of_warp;
    if (in_rope) rope_part[thread - LATENT_OCTETS] = octet;
    __syncthreads();
    float sum = 0;
    for (float part : squares) sum += part;
    if (normed) weights.apply(call.norm_weight.dtype, 0, sum / MLA_VALUE + call.norm_eps, octet);
    if (in_rope)
        turn_octet(call.rotation, turns, reinterpret_cast<const float *>(rope_part),
                   8 * (thread - LATENT_OCTETS), octet);
    return Octet::unpack(dtype,
                         dtype == DCD_F16 ? octet.pack<__half>() : octet.pack<__nv_bfloat16>());
}

static __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ Call call) {
    const paged_cache &cache = call.cache;
    start_next_grid(); // mla_decode comes next, and plans meanwhile
    if (!call.early) wait_for_previous_grid();
    if (blockIdx.y > 0) return turn_queries(call);
    const int token = blockIdx.x, slot = load_index(call.slots, token);
    const int page = slot / cache.page_size, offset = slot % cache.page_size;
    const auto row_in = [&](const operand &tensor) {
        return tensor.data + page * tensor.stride[0] + offset * tensor.stride[1];
    };
    char *row = row_in(cache.kv);
    const Octet octet = prepare_row(call, row);
    const float fp8_scale = call.shape.format == KV_FP8 ? load_once<float>(cache.scale.data) : 1;
    if (slot < 0) return;
    if (slot >= int64_t{cache.pages} * cache.page_size) {
        report_bad_index(call.fault, APPEND_SLOTS, token, slot);
        return;
    }

    switch (call.shape.format) {
    case KV_BF16:
        return store(row, threadIdx.x, octet.pack<__nv_bfloat16>());
    case KV_F16:
        return store(row, threadIdx.x, octet.clamped(F16_MAX).pack<__half>());
    case KV_FP8:
        return store(row, threadIdx.x, octet.divided_by(fp8_scale).pack_e4m3());
    case KV_MXFP4:
        return write_mxfp4(octet, row, row_in(cache.scale));
    case KV_FP8_DS:
        return write_fp8_ds(octet, row);
    }
}

static dcd_code plan(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    plan->workspace_bytes = 0;
    TRY(refuse_untyped_fp8(device, op->mla_append.untyped_fp8, error));
    return prepare_kernel(append, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const mla_append_args &args = all->mla_append;
    const uint32_t read_first = 1u << APPEND_SLOTS | bits_of(args.rotation, APPEND_POSITIONS) |
                                bit_if(args.norm_weight.dtype, APPEND_NORM_WEIGHT);
    const Call call = {args, are_constant(*context, read_first), context->fault};
    const dim3 grid(args.tokens, 1 + divide_up(args.heads * PAIRS, THREADS));
    return launch_kernel(append, {grid, THREADS, 0, 1, true}, context->stream, error, call);
}

} // namespace mla_append

PORTABLE_KERNEL(mla_append, mla_append::plan, mla_append::launch);
