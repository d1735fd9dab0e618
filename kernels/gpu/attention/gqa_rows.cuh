// How the query rows of a GQA block go to and from memory.
#ifndef DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH
#define DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH

#include "kernels/gpu/attention/results.cuh"

namespace gqa {

// A *chunk* is eight columns. Thread i has chunk i % CHUNKS of every ROW_STEP-th row.
template <int COLUMNS_, int ROWS_, int THREADS_> struct Rows {
    static constexpr int COLUMNS = COLUMNS_, ROWS = ROWS_, THREADS = THREADS_;
    static constexpr int CHUNKS = COLUMNS / 8, ROW_STEP = THREADS / CHUNKS;
    static constexpr int OWN_CHUNKS = divide_up(ROWS, ROW_STEP);

    struct alignas(16) Sums {
        float of[ROWS][COLUMNS + 8];
    };

    DEVICE static int own_column() { return threadIdx.x % CHUNKS * 8; }
    DEVICE static int own_row(int i) { return threadIdx.x / CHUNKS + i * ROW_STEP; }
};

// All threads call this, once they have written their part of `sums` and `totals` to shared
// memory. A row's totals are what normalises it, and its log2_sum.
template <class T>
DEVICE void store_results(const Params &p, const Piece &piece, const typename T::Sums &sums,
                          const float2 *totals) {
    const int column = T::own_column();
    const bool gated = piece.whole && is_gated(p);
    uint4 gates[T::OWN_CHUNKS];
#pragma unroll
    for (int i = 0; i < T::OWN_CHUNKS; i++)
        if (gated && T::own_row(i) < piece.rows)
            gates[i] = load_gates(p, query_row(p, piece.first_row + T::own_row(i)), column);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < T::OWN_CHUNKS; i++) {
        const int row = T::own_row(i);
        if (!any_lane(row < piece.rows)) break;
        Octet x;
#pragma unroll
        for (int c = 0; c < 8; c++) x.value[c] = sums.of[row][column + c];
        const float bound = lane_max<PARTIAL_GROUP / 8>(x.largest_magnitude());
        if (row >= piece.rows) continue;
        const float2 total = totals[row];
        const ResultRow<T::COLUMNS> result(p, piece, row, total.x, bound);
        if (gated) apply_gates(gates[i], x.value);
        result.store(column, x.value);
        if (column % PARTIAL_GROUP == 0)
            result.finish(p, piece, row, column / PARTIAL_GROUP, total.y);
    }
}

} // namespace gqa

#endif
