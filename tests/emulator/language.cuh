// kernels/hip/language.cuh for the emulator: the keywords, and each AMDGPU builtin that the kernels
// use, so that all above the instructions is the code that the chips get.
#ifndef DECODED_TESTS_EMULATOR_LANGUAGE_CUH
#define DECODED_TESTS_EMULATOR_LANGUAGE_CUH

#include "kernels/hip/types.cuh"
#include "tests/emulator/emulator.h"

#include <cstring>
#include <math.h>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __shared__ static // one block runs at a time
#define __launch_bounds__(...)
#define DEVICE inline __attribute__((always_inline))

#define KNOWS_GFX950 1
inline bool on_gfx950() { return emulated.gfx950; }

extern "C" int hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, struct ihipStream_t *stream);

template <class... Parameters> struct KernelCaller {
    template <size_t... I>
    static void call_with(const void *kernel, void **arguments, std::index_sequence<I...>) {
        reinterpret_cast<void (*)(Parameters...)>(const_cast<void *>(kernel))(
            *static_cast<Parameters *>(arguments[I])...);
    }
    static void call(const void *kernel, void **arguments) {
        call_with(kernel, arguments, std::index_sequence_for<Parameters...>{});
    }
};

template <class... Parameters> const void *handle_of(void (*kernel)(Parameters...)) {
    static const kernel_signature signature = {
        KernelCaller<Parameters...>::call, sizeof...(Parameters), {sizeof(Parameters)...}};
    emulator_register(reinterpret_cast<const void *>(kernel), &signature);
    return reinterpret_cast<const void *>(kernel);
}

// ---- Memory ----

inline char *dynamic_lds() { return emulator_now.lds; }

template <class T> T load_global(const void *address) {
    T value;
    memcpy(static_cast<void *>(&value), address, sizeof value);
    return value;
}
template <class T> T load_streaming(const T *address) { return *address; }
inline int load_unrepeated(const int *address) {
    const int value = __atomic_load_n(address, __ATOMIC_RELAXED);
    return emulated.index_as_seen ? emulated.index_as_seen(value) : value;
}
inline void await_memory() {}

template <class T> T emulated_raise(T *largest, T value) {
    return std::exchange(*largest, *largest > value ? *largest : value);
}
template <class T> T emulated_increment(T *count, T last) {
    return std::exchange(*count, *count >= last ? 0 : *count + 1);
}

// Macros, since a linter that is clang may know these names already.
#define __atomic_fetch_max(largest, value, order) emulated_raise(largest, value)
#define __builtin_amdgcn_atomic_inc32(count, last, order, scope) emulated_increment(count, last)
#define __builtin_amdgcn_fence(order, scope) __atomic_thread_fence(order)

// ---- Threads ----

inline const kernel_launch &implicit_arguments() { return *emulator_now.launch; }

#define __builtin_amdgcn_workitem_id_x() emulator_now.thread
#define __builtin_amdgcn_workgroup_id_x() emulator_now.block[0]
#define __builtin_amdgcn_workgroup_id_y() emulator_now.block[1]
#define __builtin_amdgcn_s_barrier emulator_barrier
#define __builtin_amdgcn_s_memrealtime() (__builtin_ia32_rdtsc() / 32)

// ---- Instructions of a whole wave ----

DEVICE uint64_t emulated_exchange(collective *kind, uint32_t a, uint32_t b) {
    emulator_join(kind, a, b);
    return emulator_now.registers.results[emulator_now.thread % WAVE_LANES];
}

DEVICE int emulated_permute(int byte_address, int value) {
    return static_cast<int>(emulated_exchange(collective_permute, value, byte_address / 4));
}

// row_ror alone: lane i of each 16 reads lane i - distance.
template <int CONTROL, int ROWS, int BANKS> DEVICE int emulated_dpp(int value) {
    static_assert(CONTROL > 0x120 && CONTROL <= 0x12F && ROWS == 0xF && BANKS == 0xF);
    const int lane = static_cast<int>(emulator_now.thread % WAVE_LANES);
    return emulated_permute(4 * (lane / 16 * 16 + (lane + 16 - CONTROL % 16) % 16), value);
}

template <class Operand>
DEVICE f32x4 emulated_mfma(collective *kind, Operand a, Operand b, f32x4 sums) {
    f32x4 &own = emulator_now.registers.sums[emulator_now.thread % WAVE_LANES];
    own = sums;
    emulator_join(kind, __builtin_bit_cast(uint64_t, a), __builtin_bit_cast(uint64_t, b));
    return own;
}

#define __builtin_amdgcn_ds_bpermute emulated_permute
#define __builtin_amdgcn_update_dpp(old, value, control, rows, banks, zero)                        \
    emulated_dpp<control, rows, banks>(value)
#define __builtin_amdgcn_ballot_w64(condition) emulated_exchange(collective_ballot, condition, 0)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, ...)                                     \
    emulated_mfma(collective_mfma_f16, a, b, sums)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, ...)                                 \
    emulated_mfma(collective_mfma_bf16, a, b, sums)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, sums, ...)                                \
    emulated_mfma(collective_mfma_fp8, a, b, sums)

// ---- Instructions of one lane ----

// Selectors from 8 up mean other things on the chip, and give junk here.
inline uint32_t emulated_perm(uint32_t high, uint32_t low, uint32_t selectors) {
    using words = uint32_t __attribute__((vector_size(16)));
    using bytes = char __attribute__((vector_size(16)));
    const words table = {low, high, 0xFFFFFFFF, 0xFFFFFFFF}, picks = {selectors};
    return words(__builtin_ia32_pshufb128(bytes(table), bytes(picks)))[0];
}

inline f16x2 emulated_pack_toward_zero(float low, float high) {
    constexpr int TOWARD_ZERO = 3;
    const auto halves = __builtin_ia32_vcvtps2ph(f32x4{low, high}, TOWARD_ZERO);
    return load_global<f16x2>(&halves);
}

inline f32x2 emulated_widen_fp8(uint32_t codes, bool upper) {
    if (upper) codes >>= 16;
    return f32x2{emulated.fp8[codes & 0xFF], emulated.fp8[codes >> 8 & 0xFF]};
}

// Only the scale's exponent counts. gfx942 has no such instruction.
inline f32x2 emulated_widen_fp4(uint32_t codes, float scale, int byte) {
    static const float VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                     -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    if (!emulated.gfx950) __builtin_trap();
    const auto power = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, scale) & 0x7F800000);
    codes >>= 8 * byte;
    return f32x2{VALUES[codes & 15], VALUES[codes >> 4 & 15]} * power;
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

#define __builtin_amdgcn_perm emulated_perm
#define __builtin_amdgcn_cvt_pkrtz emulated_pack_toward_zero
#define __builtin_amdgcn_cvt_pk_f32_fp8 emulated_widen_fp8
#define __builtin_amdgcn_cvt_scalef32_pk_f32_fp4 emulated_widen_fp4
#define __builtin_amdgcn_exp2f(x) flushed(exp2f(x))
#define __builtin_amdgcn_logf(x) log2f(flushed(x))
#define __builtin_amdgcn_sinf(turns) sinf(6.28318531f * (turns))
#define __builtin_amdgcn_cosf(turns) cosf(6.28318531f * (turns))
#define __builtin_amdgcn_rcpf(x) flushed(1 / flushed(x))
#define __builtin_amdgcn_rsqf(x) (1 / sqrtf(flushed(x)))

inline unsigned pinned_here(unsigned value) { return value; }

#endif
