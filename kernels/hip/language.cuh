// The HIP language, on clang's AMDGPU builtins alone. The kernels include no header of ROCm and
// link none of its device libraries, so every toolchain compiles the same code.
//
// This is the one file that the emulator replaces: tests/emulator/language.cuh has the same names.
#ifndef DECODED_KERNELS_HIP_LANGUAGE_CUH
#define DECODED_KERNELS_HIP_LANGUAGE_CUH

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define DEVICE __device__ inline __attribute__((always_inline))

#include "kernels/hip/types.cuh"

#include <cstring>
#include <math.h>

// gfx950's own builtins stand within `#if KNOWS_GFX950` and behind `if (on_gfx950())`.
#ifdef __gfx950__
#define KNOWS_GFX950 1
#else
#define KNOWS_GFX950 0
#endif
DEVICE constexpr bool on_gfx950() { return KNOWS_GFX950; }

// The host stub that clang makes for each kernel calls this.
extern "C" int hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, struct ihipStream_t *stream);

// What the runtime knows a kernel by.
template <class Kernel> const void *handle_of(Kernel *kernel) {
    return reinterpret_cast<const void *>(kernel);
}

// What code object v5 puts after a kernel's own arguments. The builtins for these numbers may read
// the dispatch packet instead, which is in host memory.
struct ImplicitArguments {
    uint32_t blocks[3];
    uint16_t threads;
};
DEVICE const ImplicitArguments &implicit_arguments() {
    return *(const ImplicitArguments *)__builtin_amdgcn_implicitarg_ptr();
}

// The block's dynamic shared memory.
DEVICE char *dynamic_lds() {
    extern __shared__ __attribute__((aligned(16))) char lds[];
    return lds;
}

// An access that says its address is not in LDS. The compiler cannot tell that of a pointer that
// was itself read from LDS, and a flat access would make every wait for LDS wait for it too.
template <class T> DEVICE T load_global(const void *address) {
    T value;
    __builtin_memcpy(&value, (const __attribute__((address_space(1))) char *)address, sizeof value);
    return value;
}

// For data that is read once.
template <class T> DEVICE T load_streaming(const T *address) {
    return __builtin_nontemporal_load(address);
}

// Never repeated, and unlike a volatile load not awaited until its value is used.
DEVICE int load_unrepeated(const int *address) {
    constexpr int WAVEFRONT_SCOPE = 2; // any cache may answer
    return __hip_atomic_load((const __attribute__((address_space(1))) int *)address,
                             __ATOMIC_RELAXED, WAVEFRONT_SCOPE);
}

// Until the wave's loads, stores and write-backs are done. No optimiser can remove this form.
DEVICE void await_memory() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

// The C library's functions, for the device.
static DEVICE void *memcpy(void *to, const void *from, size_t bytes) {
    return __builtin_memcpy(to, from, bytes);
}
static DEVICE bool isnan(float x) { return __builtin_isnan(x); }
static DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
static DEVICE float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
static DEVICE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static DEVICE float copysignf(float x, float y) { return __builtin_copysignf(x, y); }
static DEVICE float expf(float x) { return __builtin_expf(x); }
static DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
static DEVICE float logf(float x) { return __builtin_logf(x); }

// The same value, which the compiler can neither move nor share with another use.
DEVICE unsigned pinned_here(unsigned value) {
    asm volatile("" : "+v"(value));
    return value;
}

#endif
