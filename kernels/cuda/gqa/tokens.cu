// The GQA kernels for up to 16 query rows. An SM needs 64 KiB of slots to keep the memory busy.
#include "kernels/cuda/gqa/kernel.cuh"

namespace gqa {

template <int COLUMNS, bool FP8> static AttentionKernel with_warps_apart(bool large) {
    constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    constexpr int UNIT_SHIFT = ROW_BYTES == 512 ? 5 : COLUMNS == 128 && !FP8 ? 6 : 7;
    using T = Tiling<COLUMNS, FP8, true, COLUMNS == 64 ? 8 : 4, ROW_BYTES == 512 ? 16 : 32>;
    return describe<T>(UNIT_SHIFT, large ? T::BLOCKS : T::BLOCKS - 1);
}

AttentionKernel token_kernel(int columns, bool fp8, bool large) {
    if (columns == 64)
        return fp8 ? with_warps_apart<64, true>(large) : with_warps_apart<64, false>(large);
    if (columns == 128)
        return fp8 ? with_warps_apart<128, true>(large) : with_warps_apart<128, false>(large);
    return fp8 ? with_warps_apart<256, true>(large) : with_warps_apart<256, false>(large);
}

} // namespace gqa
