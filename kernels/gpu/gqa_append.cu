// gqa_append. A token's heads are numbered q's, k's, then v's. A block takes some of them, and a
// thread eight neighbouring values of one. Pairs meet in shared memory.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rope.cuh"
#include "kernels/gpu/untyped_fp8.h"
#include "kernels/gpu/wait.cuh"

namespace gqa_append {

constexpr int THREADS = 256;

struct Call : gqa_append_args {
    bool early; // all but q, k, v and the caches may be read before the wait
    uint64_t *fault;
};

DEVICE char *head_in(const operand &tensor, int token, int head) {
    return tensor.data + token * tensor.stride[0] + head * tensor.stride[1];
}

DEVICE char *head_in(const paged_cache &cache, int slot, int head) {
    const operand &rows = cache.kv;
    return rows.data + slot / cache.page_size * rows.stride[0] +
           slot % cache.page_size * rows.stride[1] + head * rows.stride[2];
}

template <int COLUMNS>
static __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ Call call) {
    constexpr int LANES = COLUMNS / 8;
    __shared__ float2 turns[COLUMNS / 2];
    __shared__ Octet octets[THREADS];
    start_next_grid();
    const int token = blockIdx.x, column = threadIdx.x % LANES * 8;
    const int number = (blockIdx.y * THREADS + threadIdx.x) / LANES;
    const bool is_q = number < call.heads, is_v = number >= call.heads + call.kv_heads;
    const int head = is_q ? number : number - call.heads - (is_v ? call.kv_heads : 0);
    const bool idle = is_v && head >= call.kv_heads;
    const operand &norm = is_q ? call.q_norm : call.k_norm;
    const paged_cache &cache = is_v ? call.values : call.keys;
    const bool normed = !is_v && norm.dtype != DCD_NO_DTYPE;

    if (!call.early) wait_for_previous_grid();
    NormWeights weights = {};
    if (normed) weights.load(norm, column);
    const int slot = load_index(call.slots, token);
    const float scale = call.shape.format == KV_FP8 ? load_once<float>(cache.scale.data) : 1;
    if (threadIdx.x < call.rotation.pairs)
        turns[threadIdx.x] = turn_of(call.rotation, token, threadIdx.x);
    const char *source = head_in(is_q ? call.q : is_v ? call.v : call.k, token, head) + 2 * column;
    const bool fp8 = !is_q && call.shape.format == KV_FP8;
    char *target = (is_q ? head_in(call.q_out, token, head) : head_in(cache, slot, head)) +
                   (fp8 ? column : 2 * column);
    wait_with_addresses(source, target);

    Octet octet = Octet::unpack<__nv_bfloat16>(idle ? uint4{} : load_once<uint4>(source));
    const float mean_square = lane_sum<LANES>(sum_of_squares(octet)) / COLUMNS + call.norm_eps;
    if (normed) weights.apply(norm.dtype, call.norm_offset, mean_square, octet);
    octets[threadIdx.x] = octet;
    __syncthreads();
    if (!is_v)
        turn_octet(call.rotation, turns,
                   reinterpret_cast<const float *>(&octets[threadIdx.x / LANES * LANES]), column,
                   octet);

    if (!is_q && slot >= int64_t{cache.pages} * cache.page_size)
        return report_bad_index(call.fault, GQA_APPEND_SLOTS, token, slot);
    if (!is_q && (slot < 0 || idle)) return;
    if (fp8)
        *reinterpret_cast<uint2 *>(target) = octet.divided_by(scale).pack_e4m3();
    else
        *reinterpret_cast<uint4 *>(target) = octet.pack<__nv_bfloat16>();
}

static auto kernel_for(int columns) {
    return columns == 64 ? append<64> : columns == 128 ? append<128> : append<256>;
}

static dcd_code plan(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    plan->workspace_bytes = 0;
    TRY(refuse_untyped_fp8(device, op->gqa_append.untyped_fp8, error));
    return prepare_kernel(kernel_for(op->gqa_append.columns), device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const gqa_append_args &args = all->gqa_append;
    const bool fp8 = args.shape.format == KV_FP8;
    const uint32_t read_first =
        1u << GQA_APPEND_SLOTS | bits_of(args.rotation, GQA_APPEND_POSITIONS) |
        bit_if(fp8, GQA_APPEND_K_SCALE) | bit_if(fp8, GQA_APPEND_V_SCALE) |
        bit_if(args.q_norm.dtype, GQA_APPEND_Q_NORM) | bit_if(args.k_norm.dtype, GQA_APPEND_K_NORM);
    const Call call = {args, are_constant(*context, read_first), context->fault};
    const int octets = (args.heads + 2 * args.kv_heads) * args.shape.columns / 8;
    const dim3 grid(args.tokens, divide_up(octets, THREADS));
    return launch_kernel(kernel_for(args.shape.columns), {grid, THREADS, 0, 1, true},
                         context->stream, error, call);
}

} // namespace gqa_append

PORTABLE_KERNEL(gqa_append, gqa_append::plan, gqa_append::launch);
