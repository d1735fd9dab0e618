// What an op that runs portable_quantize_fp8 as a part of itself must keep of its plan.
#ifndef DECODED_KERNELS_GPU_QUANTIZE_FP8_CUH
#define DECODED_KERNELS_GPU_QUANTIZE_FP8_CUH

#include <cstdint>

namespace quantize_fp8 {

struct Choice {
    uint64_t most_blocks;
};

} // namespace quantize_fp8

#endif
