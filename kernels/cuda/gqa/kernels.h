// CUDA's GQA kernels.
#ifndef DECODED_KERNELS_CUDA_GQA_KERNELS_H
#define DECODED_KERNELS_CUDA_GQA_KERNELS_H

#include "kernels/gpu/attention/kernels.h"

namespace gqa {

AttentionKernel token_kernel(int columns, bool fp8, int rows);
AttentionKernel draft_kernel(int columns, bool fp8, int rows); // there may be none
AttentionKernel prompt_kernel(int columns, bool fp8);

} // namespace gqa

#endif
