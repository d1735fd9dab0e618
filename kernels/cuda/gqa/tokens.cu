// The GQA kernels for 8 or 16 query rows. An SM needs 64 KiB of slots to keep the memory busy.
#include "kernels/cuda/gqa/kernel.cuh"

namespace gqa {

template <int COLUMNS, bool FP8, int ROWS> static AttentionKernel with_warps_apart() {
    constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    constexpr int UNIT_SHIFT = ROW_BYTES == 512 ? 6 : 7;
    using T = Tiling<COLUMNS, FP8, ROWS, 1, COLUMNS == 64 ? 8 : 4, ROW_BYTES == 512 ? 16 : 32>;
    return describe<T>(UNIT_SHIFT);
}

template <int COLUMNS> static AttentionKernel with_columns(bool fp8, int rows) {
    if (rows <= 8)
        return (fp8 ? with_warps_apart<COLUMNS, true, 8> : with_warps_apart<COLUMNS, false, 8>)();
    return (fp8 ? with_warps_apart<COLUMNS, true, 16> : with_warps_apart<COLUMNS, false, 16>)();
}

AttentionKernel token_kernel(int columns, bool fp8, int rows) {
    const auto choose = columns == 64    ? with_columns<64>
                        : columns == 128 ? with_columns<128>
                                         : with_columns<256>;
    return choose(fp8, rows);
}

} // namespace gqa
