// quantize_fp8 in one launch: find the largest magnitude, then convert.
//
// A barrier across the grid would hang when other work leaves no room for all its blocks. So the
// first pass is cut into shares that running blocks claim from a counter, and a block waits only
// for shares that have been claimed, by blocks that are running and wait for nothing. A tensor of a
// few tiles needs no counter: each block reads all of it.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/quantize_fp8.cuh"
#include "kernels/gpu/runs.cuh"

#include <algorithm>

namespace quantize_fp8 {

constexpr int THREADS = 512, IN_FLIGHT = 4, FEW_TILES = 3, BLOCKS_PER_PROCESSOR = 2;
constexpr uint64_t TILE = THREADS * IN_FLIGHT;

// The workspace. The last block to read it zeroes it again.
struct Progress {
    unsigned claimed, finished, left;
    unsigned largest; // f32 bits, which order as integers do
};

struct Call : quantize_fp8_args {
    uint64_t pieces;
    Progress *progress; // null for a few tiles
};

// A piece is WIDTH elements: 8 where the layout allows wide accesses, else 1.
template <int WIDTH> DEVICE uint4 load_piece(const Call &call, uint64_t piece) {
    if (piece >= call.pieces) return {};
    const char *x = call.x + locate(call.runs, piece * WIDTH, 2, 1).src;
    return WIDTH == 8 ? load_once<uint4>(x) : uint4{load_once<uint16_t>(x), 0, 0, 0};
}

template <int WIDTH> DEVICE void store_piece(const Call &call, uint64_t piece, uint2 codes) {
    char *out = call.out + locate(call.runs, piece * WIDTH, 2, 1).dst;
    if (WIDTH == 8)
        *reinterpret_cast<uint2 *>(out) = codes;
    else
        *out = static_cast<char>(codes.x);
}

// Share s of n is tiles s, s + n, ... The whole block calls this, and every thread gets the result.
template <int WIDTH>
DEVICE float largest_in_share(const Call &call, unsigned share, unsigned shares) {
    float largest = 0;
    for (uint64_t tile = share * TILE; tile < call.pieces; tile += shares * TILE) {
        uint4 words[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            words[i] = load_piece<WIDTH>(call, tile + i * THREADS + threadIdx.x);
#pragma unroll
        for (const uint4 &piece : words)
            largest = fmaxf(largest, Octet::unpack(call.shape.x_dtype, piece).largest_magnitude());
    }
    constexpr int WARPS = THREADS / WARP_SIZE;
    __shared__ float of_warp[WARPS];
    largest = lane_max<WARP_SIZE>(largest);
    if (threadIdx.x % WARP_SIZE == 0) of_warp[threadIdx.x / WARP_SIZE] = largest;
    __syncthreads();
    return lane_max<WARPS>(of_warp[threadIdx.x % WARPS]);
}

// Thread 0's value, for the whole block.
DEVICE unsigned broadcast(unsigned value) {
    __shared__ unsigned shared;
    __syncthreads();
    if (threadIdx.x == 0) shared = value;
    __syncthreads();
    return shared;
}

DEVICE unsigned await_largest(Progress *progress) {
    const volatile Progress *seen = progress;
    while (seen->finished < gridDim.x) {
    }
    __threadfence();
    return seen->largest;
}

template <int WIDTH> DEVICE float largest_in_grid(const Call &call) {
    Progress *progress = call.progress;
    const bool leader = threadIdx.x == 0;
    const auto claim = [&] { return broadcast(leader ? atomicAdd(&progress->claimed, 1) : 0); };
    for (unsigned share = claim(); share < gridDim.x; share = claim()) {
        const float largest = largest_in_share<WIDTH>(call, share, gridDim.x);
        if (!leader) continue;
        atomicMax(&progress->largest, __float_as_uint(largest));
        __threadfence();
        atomicAdd(&progress->finished, 1);
    }
    return __uint_as_float(broadcast(leader ? await_largest(progress) : 0));
}

DEVICE void leave(Progress *progress) {
    __threadfence();
    if (atomicAdd(&progress->left, 1) == gridDim.x - 1) *progress = {};
}

template <int WIDTH>
static __global__ void __launch_bounds__(THREADS) quantize(const __grid_constant__ Call call) {
    start_next_grid();
    wait_for_previous_grid();
    const float largest =
        call.progress ? largest_in_grid<WIDTH>(call) : largest_in_share<WIDTH>(call, 0, 1);
    const float scale = fmaxf(largest, 1e-12f) / E4M3_MAX;
    const uint64_t thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread == 0) *call.scale = scale;
    for (uint64_t piece = thread; piece < call.pieces; piece += gridDim.x * THREADS) {
        const Octet octet = Octet::unpack(call.shape.x_dtype, load_piece<WIDTH>(call, piece));
        store_piece<WIDTH>(call, piece, octet.divided_by(scale).pack_e4m3());
    }
    if (call.progress && threadIdx.x == 0) leave(call.progress);
}

static bool holds_octets(const quantize_fp8_args &args) {
    int64_t src = reinterpret_cast<intptr_t>(args.x), dst = reinterpret_cast<intptr_t>(args.out);
    for (int axis = 0; axis < args.runs.ndim; axis++) {
        src |= args.runs.src_stride[axis];
        dst |= args.runs.dst_stride[axis];
    }
    return args.runs.length % 8 == 0 && src % 16 == 0 && dst % 8 == 0;
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = plan->zeroed_bytes = sizeof(Progress);
    store_choice(plan, Choice{static_cast<uint64_t>(device->processors) * BLOCKS_PER_PROCESSOR});
    TRY(prepare_kernel(quantize<1>, device, error));
    return prepare_kernel(quantize<8>, device, error);
}

static dcd_code launch(const op_plan *plan, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const quantize_fp8_args &args = all->quantize_fp8;
    const bool wide = holds_octets(args);
    const uint64_t pieces = args.runs.count * args.runs.length / (wide ? 8 : 1);
    const bool few = pieces <= FEW_TILES * TILE;
    const Call call = {args, pieces, few ? nullptr : static_cast<Progress *>(context->workspace)};
    const unsigned blocks =
        std::min(divide_up<uint64_t>(pieces, THREADS), load_choice<Choice>(plan).most_blocks);
    return launch_kernel(wide ? quantize<8> : quantize<1>, {blocks, THREADS, 0, 1, true},
                         context->stream, error, call);
}

} // namespace quantize_fp8

PORTABLE_KERNEL(quantize_fp8, quantize_fp8::plan, quantize_fp8::launch);
