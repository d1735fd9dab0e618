// The plain types of kernels: CUDA's small structs, and the vectors that builtins take.
#ifndef DECODED_KERNELS_HIP_TYPES_CUH
#define DECODED_KERNELS_HIP_TYPES_CUH

#include <cstddef>
#include <cstdint>

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {}
};

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};

// Tags for the two 16-bit formats.
struct __half;
struct __nv_bfloat16;

using f32x2 = float __attribute__((vector_size(8)));
using f32x4 = float __attribute__((vector_size(16)));
using f16x2 = _Float16 __attribute__((vector_size(4)));
using f16x4 = _Float16 __attribute__((vector_size(8)));
using i16x4 = short __attribute__((vector_size(8)));

#endif
