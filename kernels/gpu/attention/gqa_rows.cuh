// How the query rows of a GQA block go to and from memory.
#ifndef DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH
#define DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH

#include "kernels/gpu/attention/results.cuh"

namespace gqa {

// A *chunk* is eight columns. Thread i has chunk i % CHUNKS of every ROW_STEP-th row. A row's
// result comes in PARTS parts, each over some of the piece's cache rows.
template <int COLUMNS_, int ROWS_, int THREADS_, int PARTS_ = 1> struct Rows {
    static constexpr int COLUMNS = COLUMNS_, ROWS = ROWS_, THREADS = THREADS_, PARTS = PARTS_;
    static constexpr int CHUNKS = COLUMNS / 8, ROW_STEP = THREADS / CHUNKS;
    static constexpr int OWN_CHUNKS = divide_up(ROWS, ROW_STEP);

    struct alignas(16) Sums {
        float of[PARTS][ROWS][COLUMNS + 8];
        float2 totals[PARTS][ROWS]; // the sum of the weights, and the score whose weight is 1
    };

    DEVICE static int own_column() { return threadIdx.x % CHUNKS * 8; }
    DEVICE static int own_row(int i) { return threadIdx.x / CHUNKS + i * ROW_STEP; }
};

// Gives the totals of the whole.
template <class T>
DEVICE float2 join_parts(const typename T::Sums &sums, int row, int column, Octet &joined) {
    float reference = sums.totals[0][row].y, total = 0;
#pragma unroll
    for (int part = 1; part < T::PARTS; part++)
        reference = fmaxf(reference, sums.totals[part][row].y);
#pragma unroll
    for (int part = 0; part < T::PARTS; part++) {
        const float2 own = sums.totals[part][row];
        const float factor = T::PARTS > 1 ? fast_exp2(own.y - reference) : 1;
        total += factor * own.x;
#pragma unroll
        for (int c = 0; c < 8; c++)
            joined.value[c] =
                factor * sums.of[part][row][column + c] + (part ? joined.value[c] : 0);
    }
    return {total, reference};
}

// All threads call this, once they have written their part of `sums` to shared memory.
template <class T>
DEVICE void store_results(const Params &p, const Piece &piece, const typename T::Sums &sums,
                          float value_factor) {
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
        const float2 total = join_parts<T>(sums, row, column, x);
        const float bound = lane_max<PARTIAL_GROUP / 8>(x.largest_magnitude());
        if (row >= piece.rows) continue;
        const float factor = total.x == 0 ? 0 : __fdividef(value_factor, total.x);
        const ResultRow<T::COLUMNS> result(p, piece, row, factor, bound);
        if (gated) apply_gates(gates[i], x.value);
        result.store(column, x.value);
        if (column % PARTIAL_GROUP == 0)
            result.finish(p, piece, row, column / PARTIAL_GROUP, total.y + __log2f(total.x));
    }
}

} // namespace gqa

#endif
