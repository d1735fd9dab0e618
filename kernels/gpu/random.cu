// random. A thread makes two neighbouring values at a time, which come from one draw.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/runs.cuh"

// It needs the platform's keywords.
#include "kernels/draws.h"

#include <algorithm>

namespace random_fill {

constexpr uint64_t THREADS = 256, MAX_BLOCKS = 1 << 14;

DEVICE float2 draw_pair(const random_args &args, uint64_t number) {
    const uint64_t bits = draw_bits(args.seed, number);
    const float radius = args.deviation * sqrtf(-2 * logf(as_fraction(bits >> 32)));
    const float angle = draw_angle(bits);
    return {args.mean + radius * __cosf(angle), args.mean + radius * __sinf(angle)};
}

template <class Element> DEVICE void put(const random_args &args, uint64_t index, Element value) {
    if (index >= static_cast<uint64_t>(args.runs.count * args.runs.length)) return;
    const int64_t offset = locate(args.runs, index, sizeof value, sizeof value).dst;
    *reinterpret_cast<Element *>(args.out + offset) = value;
}

template <class Element>
DEVICE void put_pair(const random_args &args, uint64_t pair, uint64_t codes) {
#pragma unroll 1
    for (int i = 0; i < 2; i++) put<Element>(args, 2 * pair + i, codes >> 8 * sizeof(Element) * i);
}

static __global__ void __launch_bounds__(THREADS)
    fill_normal(const __grid_constant__ random_args parameters, uint64_t pairs) {
    const random_args &args = hold_parameters(parameters);
    const dcd_dtype dtype = args.shape.dtype;
    start_next_grid();
    wait_for_previous_grid();
    for (uint64_t i = blockIdx.x * THREADS + threadIdx.x; i < pairs; i += gridDim.x * THREADS) {
        const float2 v = draw_pair(args, i);
        if (dtype == DCD_E2M1)
            put<uint8_t>(args, i, float_to_e2m1(v.x) | float_to_e2m1(v.y) << 4);
        else if (dtype == DCD_E4M3)
            put_pair<uint8_t>(args, i, pack_e4m3_pair(v.x, v.y));
        else if (dtype == DCD_F32)
            put_pair<uint32_t>(args, i,
                               __float_as_uint(v.x) | uint64_t{__float_as_uint(v.y)} << 32);
        else
            put_pair<uint16_t>(args, i,
                               dtype == DCD_F16 ? pack_pair<__half>(v.x, v.y)
                                                : pack_pair<__nv_bfloat16>(v.x, v.y));
    }
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *, dcd_error *error) {
    return prepare_kernel(fill_normal, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const random_args &args = all->random;
    const uint64_t elements = args.runs.count * args.runs.length;
    const uint64_t pairs = args.shape.dtype == DCD_E2M1 ? elements : (elements + 1) / 2;
    const unsigned blocks = std::min(divide_up(pairs, THREADS), MAX_BLOCKS);
    return launch_kernel(fill_normal, {blocks, THREADS, 0, 1, true}, context->stream, error, args,
                         pairs);
}

} // namespace random_fill

PORTABLE_KERNEL(random, random_fill::plan, random_fill::launch);
