// The softmax of the wgmma kernels and of GQA. A weight is 2^(score - reference). The reference is
// no running maximum: it moves only when some weight would overflow f16. So the sums are seldom
// rescaled, and lanes that hold different tokens seldom have to confer.
//
// Where a token's values lack a power of two, its f16 weight has that too. The reference then
// follows the *level*, which is the score plus that power's exponent.
#ifndef DECODED_KERNELS_CUDA_ATTENTION_WEIGHTS_CUH
#define DECODED_KERNELS_CUDA_ATTENTION_WEIGHTS_CUH

#include "kernels/gpu/attention/params.h"
#include "kernels/gpu/formats.cuh"

#include <cfloat>

namespace attention {

// A new reference gives the row's largest weight this exponent; it may then grow to the limit.
constexpr int FRESH_EXPONENT = 6, EXPONENT_LIMIT = 15;
// No token's power of two is smaller, so that a weight that offsets it stays finite.
constexpr int LEAST_TOKEN_EXPONENT = -104;
// Such a weight may be near 2^120, so their sum is kept smaller.
constexpr int SUM_SHIFT = 12;
constexpr float SUM_UNIT = 1.0f / (1 << SUM_SHIFT);

// bf16 weights need no headroom below, and large bf16 values would overflow the sums.
template <class Half> DEVICE float moved_reference(float reference, float largest) {
    constexpr float FRESH = IS_BF16<Half> ? 0 : FRESH_EXPONENT;
    constexpr float LIMIT = IS_BF16<Half> ? 8 : EXPONENT_LIMIT;
    return largest - reference > LIMIT ? largest - FRESH : reference;
}

DEVICE float exponent_of(float power) {
    return static_cast<float>((__float_as_int(power) >> 23) - 127);
}

// The weight without its token's power. It is taken from the level as that was rounded, since a
// huge score may have swallowed the exponent.
DEVICE float weight_of(float level, float reference, float exponent) {
    return fast_exp2(level - reference - exponent);
}

// A sum of weights under a greater reference. The sum may be so large that it still counts where
// the whole factor would underflow.
DEVICE float moved_sum(float sum, float old_reference, float reference) {
    const float root = fast_exp2(0.5f * (old_reference - reference));
    return sum * root * root;
}

} // namespace attention

#endif
