// The scalar functions of gdn_decode and gdn_conv.
#ifndef DECODED_KERNELS_GPU_GDN_MATH_CUH
#define DECODED_KERNELS_GPU_GDN_MATH_CUH

#include "kernels/gpu/platform.cuh"

namespace gdn {

using bf16 = __nv_bfloat16;

constexpr float L2_NORM_EPS = 1e-6f;

// Good for a 16-bit result, not for the f32 state.
DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.44269504f * x)); }

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

DEVICE float activate(gdn_activation activation, float x) {
    return activation == GDN_SILU ? x * fast_sigmoid(x) : fast_sigmoid(x);
}

// exp(-exp(a_log) * softplus(x))
DEVICE float decay(float a_log, float x) {
    const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    return expf(-expf(a_log) * softplus);
}

} // namespace gdn

#endif
