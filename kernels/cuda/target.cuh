// What the chip that device code is being compiled for has. Host code is compiled once for all
// chips, so it asks cuda_chip (chip.h) instead.
#ifndef DECODED_KERNELS_CUDA_TARGET_CUH
#define DECODED_KERNELS_CUDA_TARGET_CUH

#define DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH__
constexpr int TARGET = __CUDA_ARCH__ / 10;
#else
constexpr int TARGET = 0;
#endif

constexpr bool HAS_E4M3 = TARGET >= 89, HAS_E2M1 = TARGET >= 100; // conversions
// With bulk copies come tensor maps, clusters and dependent launch.
constexpr bool HAS_BULK_COPIES = TARGET >= 90;

// Only kernels that have wgmma trade registers between their warps.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

// The blocks of a kernel that an SM must have registers for. On other chips, Hopper's may spill.
constexpr int blocks_per_sm(int on_hopper, int elsewhere) {
    return HAS_WGMMA ? on_hopper : elsewhere;
}

// Unless WANTED, no plan chooses the kernel on this chip, and what follows is not compiled for it.
template <bool WANTED> DEVICE void only_if() {
    if constexpr (!WANTED) {
        __trap();
        __builtin_unreachable();
    }
}

#endif
