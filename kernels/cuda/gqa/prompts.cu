// The GQA kernels for many query rows: 128 to a block.
#include "kernels/cuda/gqa/kernel.cuh"

namespace gqa {

template <int COLUMNS> static AttentionKernel with_warps_together(bool fp8) {
    return fp8 ? describe<Tiling<COLUMNS, true, 128, 8, 8, 64>>(6)
               : describe<Tiling<COLUMNS, false, 128, 8, 8, 64>>(6);
}

AttentionKernel prompt_kernel(int columns, bool fp8) {
    if (columns == 64) return with_warps_together<64>(fp8);
    return columns == 128 ? with_warps_together<128>(fp8) : with_warps_together<256>(fp8);
}

} // namespace gqa
