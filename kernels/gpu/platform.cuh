// What portable kernels, the .cu and .cuh files of this folder, may use of the platform: the
// language that CUDA and HIP have in common, and these names, which each vendor's headers define.
//
//   DEVICE, WARP_SIZE                        a warp has 32 or 64 lanes
//   this_thread                              threadIdx.x, which is kept in no register
//   lane_xor, lane_read, lane_below          exchanges within a warp
//   any_lane, fast_exp2, fast_reciprocal, clock_ns
//   load_once, read_once                     loads that are never repeated
//   pin                                      has a pointer worked out by here; may do nothing
//   prefetch_l2, bulk_prefetch_l2            may do nothing
//   hold_parameters                          where a kernel with many parameters reads them
//   __half, __nv_bfloat16, IS_BF16           as tags only
//   pack_pair, unpack_pair, pack_e4m3_pair   conversions
//   start_next_grid, wait_for_previous_grid  may do nothing where launches never overlap
//   MAY_START_EARLY                          false there
//   LaunchShape, has_clusters, blocks_per_sm, prepare_kernel, launch_kernel
#ifndef DECODED_KERNELS_GPU_PLATFORM_CUH
#define DECODED_KERNELS_GPU_PLATFORM_CUH

#ifdef DECODED_HIP_LANGUAGE
#include "kernels/hip/launch.cuh"
#else
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#endif

#include "kernels/gpu/ops.h"

#include <cstring>
#include <type_traits>

constexpr bool NEEDS_L1 = true; // for prepare_kernel

// A plan's choice, as a struct of the op's own.
template <class Choice> void store_choice(op_plan *plan, const Choice &choice) {
    static_assert(sizeof(Choice) <= PLAN_CHOICE_BYTES && std::is_trivially_copyable_v<Choice>);
    memcpy(plan->choice, &choice, sizeof choice);
}

template <class Choice> Choice load_choice(const op_plan *plan) {
    Choice choice;
    memcpy(static_cast<void *>(&choice), plan->choice, sizeof choice);
    return choice;
}

template <class Integer> __host__ __device__ constexpr Integer divide_up(Integer n, Integer step) {
    return (n + step - 1) / step;
}

// Over each aligned run of LANES lanes. Every lane gets the same bits.
template <int LANES> DEVICE float lane_sum(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) value += lane_xor(value, mask);
    return value;
}

// NaN takes no part.
template <int LANES> DEVICE float lane_max(float value) {
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) value = fmaxf(value, lane_xor(value, mask));
    return value;
}

#endif
