// The RMS norm that may come before a product. Its weights are applied to x, and its 1 / rms to the
// finished sums, so that nothing waits for the sum of squares.
#ifndef DECODED_KERNELS_CUDA_GEMV_NORM_CUH
#define DECODED_KERNELS_CUDA_GEMV_NORM_CUH

#include "kernels/cuda/gemv/formats.cuh"
#include "kernels/gpu/formats.cuh"

namespace gemv {

struct Norm {
    dcd_dtype dtype;              // of its weights; DCD_NO_DTYPE if there is no norm
    float eps, offset, per_value; // the last is 1 / K
    bool in_pairs; // the weights have x's type and the offset is 0 or 1: see weigh_pairs

    DEVICE float inverse_rms(float squares) const { return rsqrtf(fmaf(squares, per_value, eps)); }

    // Eight values times eight weights. `high` has the second four of f32 weights.
    template <class Half> DEVICE uint4 weigh(uint4 x, uint4 low, uint4 high) const {
        Octet weights = {{__uint_as_float(low.x), __uint_as_float(low.y), __uint_as_float(low.z),
                          __uint_as_float(low.w), __uint_as_float(high.x), __uint_as_float(high.y),
                          __uint_as_float(high.z), __uint_as_float(high.w)}};
        if (dtype != DCD_F32) weights = Octet::unpack(dtype, low);
        Octet values = Octet::unpack<Half>(x);
#pragma unroll
        for (int i = 0; i < OCTET; i++) values.value[i] *= weights.value[i] + offset;
        return values.pack<Half>();
    }

    // The same with one rounding and a quarter of the instructions.
    template <class Half> DEVICE uint4 weigh_pairs(uint4 x, uint4 weights) const {
        const uint32_t offsets = pack_pair<Half>(offset, offset);
        const auto weighed = [&](uint32_t pair, uint32_t weight) {
            return multiply_add_pairs<Half>(pair, weight, multiply_pairs<Half>(pair, offsets));
        };
        return {weighed(x.x, weights.x), weighed(x.y, weights.y), weighed(x.z, weights.z),
                weighed(x.w, weights.w)};
    }
};

// The sum of the squares of token g's chunk, in the lane whose t is g / 2. It is on the diagonal of
// x times its transpose.
template <class Half, int OCTETS> DEVICE float sum_of_squares(const uint4 (&x)[OCTETS]) {
    float first[4] = {}, second[4] = {};
#pragma unroll
    for (const uint4 &v : x) {
        mma_16x8x16<Half>(first, {v.x, v.z, v.y, v.w}, v.x, v.y);
        mma_16x8x16<Half>(second, {v.x, v.z, v.y, v.w}, v.z, v.w);
    }
    return threadIdx.x / 4 % 2 ? first[1] + second[3] : first[0] + second[2];
}

} // namespace gemv

#endif
