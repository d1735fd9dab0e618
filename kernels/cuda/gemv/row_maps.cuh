// Tensor copies that bring one line of each of many rows: a chunk of a band, or a slab of a group.
#ifndef DECODED_KERNELS_CUDA_GEMV_ROW_MAPS_CUH
#define DECODED_KERNELS_CUDA_GEMV_ROW_MAPS_CUH

#include "kernels/cuda/gemv/feed.cuh"

namespace gemv {

// Of a tensor [matrices, rows, bytes]. A tensor copy writes zeros more slowly than values, so the
// rows after the last whole box have a map of their own.
struct RowMaps {
    CUtensorMap whole, end;
    int box_rows;    // 0 if there are no maps
    int matrix_mask; // 0 if all matrices are the same

    // By one thread, which has announced their bytes.
    DEVICE void copy(int matrix, int first_row, int rows, int line, uint32_t to, Mbarrier &full,
                     uint64_t policy) const {
#pragma unroll 1
        for (int row = 0; row < rows; row += box_rows)
            tensor_copy(to + row * LINE_BYTES, &whole + (row + box_rows > rows),
                        {line * LINE_BYTES, first_row + row, matrix & matrix_mask}, full, policy);
    }
};

} // namespace gemv

#endif
