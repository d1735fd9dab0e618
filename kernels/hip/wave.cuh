// What kernels/gpu/platform.cuh asks of a platform, for 64-lane wavefronts: threads, exchanges
// between lanes, barriers, atomics and scalar arithmetic.
#ifndef DECODED_KERNELS_HIP_WAVE_CUH
#define DECODED_KERNELS_HIP_WAVE_CUH

#include DECODED_HIP_LANGUAGE
#include "proto/formats.h"

#include <type_traits>

#define __grid_constant__ // every kernel argument is

constexpr int WARP_SIZE = 64, MOST_WAVES = 16;

template <class To, class From> DEVICE To bit_cast(From value) {
    return __builtin_bit_cast(To, value);
}

// ---- Threads. Blocks have one dimension and whole waves, or a single thread ----

// The compiler moves a long loop's tests of the index out of it, and each then holds two scalar
// registers. A file that would spill for that defines FRESH_THREAD_INDEX.
#ifdef FRESH_THREAD_INDEX
#define threadIdx dim3(pinned_here(__builtin_amdgcn_workitem_id_x()) % 1024, 0, 0)
#else
#define threadIdx dim3(__builtin_amdgcn_workitem_id_x(), 0, 0)
#endif
#define blockDim dim3(implicit_arguments().threads)
#define blockIdx dim3(__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), 0)
#define gridDim dim3(implicit_arguments().blocks[0], implicit_arguments().blocks[1])

DEVICE int this_lane() { return threadIdx.x % WARP_SIZE; }
DEVICE uint32_t this_thread() { return threadIdx.x; }
DEVICE int this_wave() { return threadIdx.x / WARP_SIZE; }

// Launches never overlap.
constexpr bool MAY_START_EARLY = false;
DEVICE void start_next_grid() {}
DEVICE void wait_for_previous_grid() {}
DEVICE uint64_t clock_ns() { return __builtin_amdgcn_s_memrealtime() * 10; } // of 100 MHz
template <class T> DEVICE void pin(T &) {}
DEVICE void prefetch_l2(const void *) {}
DEVICE void bulk_prefetch_l2(const void *, int) {}

// ---- Exchanges within a converged wave ----

template <class T> DEVICE T lane_read(T value, int lane) {
    if constexpr (sizeof(T) == 8) {
        const auto words = bit_cast<uint2>(value);
        return bit_cast<T>(uint2{lane_read(words.x, lane), lane_read(words.y, lane)});
    } else {
        return bit_cast<T>(__builtin_amdgcn_ds_bpermute(4 * lane, bit_cast<int>(value)));
    }
}
template <class T> DEVICE T lane_xor(T value, int mask) {
    return lane_read(value, this_lane() ^ mask);
}
// The lowest `distance` lanes get their own value.
template <class T> DEVICE T lane_below(T value, int distance) {
    return lane_read(value, this_lane() - (this_lane() >= distance ? distance : 0));
}

DEVICE uint64_t lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
DEVICE bool any_lane(bool condition) { return lanes_where(condition) != 0; }

// Over each aligned run of 16 lanes, by rotations that do not pass through LDS. Each one is by half
// of the values' period, so every lane gets the same bits.
template <int DISTANCE = 8> DEVICE float sum_of_16_lanes(float value) {
    constexpr int ROTATE_ROW = 0x120, ALL = 0xF;
    value += bit_cast<float>(__builtin_amdgcn_update_dpp(0, bit_cast<int>(value),
                                                         ROTATE_ROW + DISTANCE, ALL, ALL, true));
    if constexpr (DISTANCE > 1) value = sum_of_16_lanes<DISTANCE / 2>(value);
    return value;
}

// ---- Barriers and memory ----

DEVICE void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE bool __syncthreads_or(bool condition) {
    __shared__ bool of_wave[MOST_WAVES];
    of_wave[this_wave()] = any_lane(condition);
    __syncthreads();
    const bool found = any_lane(this_lane() < int(blockDim.x / WARP_SIZE) && of_wave[this_lane()]);
    __syncthreads();
    return found;
}

// The compiler keeps a kernel's parameters in scalar registers, and spills them if there are many.
// Read from LDS they take vector registers, and only while needed. The whole block calls this.
template <class T> DEVICE const T &hold_parameters(const T &parameters) {
    __shared__ T copy;
    if (threadIdx.x == 0) copy = parameters;
    __syncthreads();
    return copy;
}

// These chips have several dies, each with an L2 of its own. A release writes it back and an
// acquire invalidates it. Some versions of LLVM drop the wait for the write-back, so it is
// explicit.
DEVICE void __threadfence() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    await_memory();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}
DEVICE void __threadfence_system() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    await_memory();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

template <class T, class Term> DEVICE T atomicAdd(T *sum, Term term) {
    return __atomic_fetch_add(sum, term, __ATOMIC_RELAXED);
}
DEVICE uint32_t atomicMax(uint32_t *largest, uint32_t value) {
    return __atomic_fetch_max(largest, value, __ATOMIC_RELAXED);
}
// Counts up to `last` and then starts again at 0.
DEVICE uint32_t atomicInc(uint32_t *count, uint32_t last) {
    return __builtin_amdgcn_atomic_inc32(count, last, __ATOMIC_RELAXED, "agent");
}

// An int may be an index, and is read exactly once. Reading data again would do no harm.
template <class T> DEVICE T load_once(const void *pointer) {
    if constexpr (std::is_same_v<T, int>) return load_unrepeated(static_cast<const int *>(pointer));
    return load_global<T>(pointer);
}
DEVICE int read_once(const int *entry) { return load_unrepeated(entry); }
// For what an earlier kernel wrote, which has ended.
template <class T> DEVICE T __ldcg(const T *pointer) { return *pointer; }

// ---- Integers ----

template <class A, class B> DEVICE std::common_type_t<A, B> min(A a, B b) {
    const std::common_type_t<A, B> x = a, y = b;
    return x < y ? x : y;
}
template <class A, class B> DEVICE std::common_type_t<A, B> max(A a, B b) {
    const std::common_type_t<A, B> x = a, y = b;
    return x > y ? x : y;
}
DEVICE uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
DEVICE int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
DEVICE int __popc(uint32_t bits) { return __builtin_popcount(bits); }

// Byte i of the result is byte `selectors` byte i of these eight: 0 to 3 in `low`, 4 to 7 in
// `high`.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    return __builtin_amdgcn_perm(high, low, selectors);
}

// ---- Floats ----

DEVICE uint32_t __float_as_uint(float value) { return bit_cast<uint32_t>(value); }
DEVICE float __uint_as_float(uint32_t bits) { return bit_cast<float>(bits); }

// The chip's own approximations, good to one unit in the last place. They flush subnormals.
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_divide(float x, float y) { return x * fast_reciprocal(y); }
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_sin(float x) { return __builtin_amdgcn_sinf(x * 0.159154943f); } // in turns
DEVICE float fast_cos(float x) { return __builtin_amdgcn_cosf(x * 0.159154943f); }

// For x from 0 to 1. The quotient undoes the rounding of 1 + x.
DEVICE float log_of_one_plus(float x) {
    const float sum = 1 + x;
    return sum == 1 ? x : logf(sum) * fast_divide(x, sum - 1);
}

// Near 0 the quotient would cancel, and the series is good to 1e-7.
DEVICE float fast_tanh(float x) {
    const float square = x * x, e = fast_exp(-2 * fabsf(x));
    const float series = x * (1 + square * (-1.0f / 3 + square * (2.0f / 15 - square * 0.053f)));
    return square < 0.06f ? series : copysignf(fast_divide(1 - e, 1 + e), x);
}

// As the shared kernels spell them. The C library has these names too, so no function can.
#define __expf fast_exp
#define __log2f fast_log2
#define rsqrtf fast_rsqrt
#define __fdividef fast_divide
#define __sinf fast_sin
#define __cosf fast_cos
#define rsqrtf fast_rsqrt
#define log1pf log_of_one_plus

// ---- Pairs of 16-bit values. `Half` is __half or __nv_bfloat16 ----

template <class Half> constexpr bool IS_BF16 = std::is_same_v<Half, __nv_bfloat16>;

// For values that `Half` holds exactly: one instruction, which cuts off and does not round.
template <class Half> DEVICE uint32_t pack_exact_pair(float low, float high) {
    if constexpr (IS_BF16<Half>)
        return pick_bytes(__float_as_uint(low), __float_as_uint(high), 0x07060302);
    else
        return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

// Rounds to nearest even.
template <class Half> DEVICE uint32_t pack_pair(float low, float high) {
    if constexpr (IS_BF16<Half>)
        return float_to_bf16(low) | uint32_t{float_to_bf16(high)} << 16;
    else
        return bit_cast<uint32_t>(f16x2{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

template <class Half> DEVICE float2 unpack_pair(uint32_t pair) {
    if constexpr (IS_BF16<Half>)
        return {__uint_as_float(pair << 16), __uint_as_float(pair >> 16 << 16)};
    const auto values = bit_cast<f16x2>(pair);
    return {static_cast<float>(values[0]), static_cast<float>(values[1])};
}

// In software: gfx942's instruction would give e4m3fnuz.
DEVICE uint16_t pack_e4m3_pair(float low, float high) {
    return float_to_e4m3(low) | float_to_e4m3(high) << 8;
}

#endif
