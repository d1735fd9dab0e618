// The GQA kernels for 32 or 64 query rows, as in checking a few drafted tokens of each request. A
// warp has the registers for 32 rows, or for 16 rows of 256 columns.
#include "kernels/cuda/gqa/kernel.cuh"

namespace gqa {

template <bool FP8> static AttentionKernel with_format(int columns, int rows) {
    if (rows > 32)
        return columns == 64 ? describe<Tiling<64, FP8, 64, 2, 4, 64>>(7) : AttentionKernel{};
    if (columns == 64) return describe<Tiling<64, FP8, 32, 1, 4, 32>>(7);
    if (columns == 128) return describe<Tiling<128, FP8, 32, 1, 4, 32>>(7);
    return describe<Tiling<256, FP8, 32, 2, 4, FP8 ? 32 : 16>>(6);
}

AttentionKernel draft_kernel(int columns, bool fp8, int rows) {
    return (fp8 ? with_format<true> : with_format<false>)(columns, rows);
}

} // namespace gqa
