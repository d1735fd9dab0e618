// What takes a dot product to a score in base 2.
#ifndef DECODED_KERNELS_CUDA_MLA_SCORES_CUH
#define DECODED_KERNELS_CUDA_MLA_SCORES_CUH

#include "kernels/gpu/mla/requests.cuh"

namespace mla {

DEVICE float scalar_or_one(const operand &scalar, bool present) {
    return present ? __int_as_float(read_once(entries_of(scalar))) : 1;
}

DEVICE float cap_score(const Params &p, float score) {
    return tanhf(score * p.inverse_cap) * p.logit_cap * LOG2_E;
}

} // namespace mla

#endif
