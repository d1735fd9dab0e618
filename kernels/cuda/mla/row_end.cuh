// What a scorer tells the accumulators about a query row at the end of a piece, so that each of
// their threads need not work it out.
#ifndef DECODED_KERNELS_CUDA_MLA_ROW_END_CUH
#define DECODED_KERNELS_CUDA_MLA_ROW_END_CUH

#include "kernels/gpu/attention/results.cuh"

namespace mla {

struct alignas(16) RowEnd {
    char *place; // null: a spare row
    float factor, log2_sum;

    // Also stores a whole piece's lse.
    DEVICE static RowEnd of(const Params &p, const Piece &piece, int row, float factor,
                            float log2_sum) {
        if (row >= piece.rows) return {};
        if (piece.whole) store_lse(p, query_row(p, piece.first_row + row), log2_sum);
        return {ResultRow<MLA_VALUE>::place(p, piece, row), factor, log2_sum};
    }
};

} // namespace mla

#endif
