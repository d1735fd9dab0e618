// What takes a dot product to a score in base 2.
#ifndef DECODED_KERNELS_CUDA_MLA_SCORES_CUH
#define DECODED_KERNELS_CUDA_MLA_SCORES_CUH

#include "kernels/gpu/attention/requests.cuh"

namespace mla {

DEVICE float cap_score(const Params &p, float score) {
    return tanhf(score * p.inverse_cap) * p.logit_cap * LOG2_E;
}

} // namespace mla

#endif
