// CUDA's GQA kernels.
#ifndef DECODED_KERNELS_CUDA_GQA_KERNELS_H
#define DECODED_KERNELS_CUDA_GQA_KERNELS_H

#include "kernels/gpu/attention/kernels.h"

namespace gqa {

// A `large` batch gets as many blocks as fit on an SM, which hide the ends of each other's pieces.
AttentionKernel token_kernel(int columns, bool fp8, bool large);
AttentionKernel prompt_kernel(int columns, bool fp8);

} // namespace gqa

#endif
