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
        float of[PARTS][ROWS][COLUMNS + (PARTS > 1 ? 4 : 8)]; // spread over the banks
        float2 totals[PARTS][ROWS]; // the sum of the weights, and the score whose weight is 1
    };

    // Pinned, or all that follows from it would be worked out at the start and held in registers.
    DEVICE static uint32_t thread() {
        uint32_t number = threadIdx.x;
        pin(number);
        return number % THREADS;
    }
    DEVICE static int own_column() { return thread() % CHUNKS * 8; }
    DEVICE static int own_row(int i) { return thread() / CHUNKS + i * ROW_STEP; }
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
    // With few rows to a thread, their instructions fill each other's latencies.
    constexpr int TOGETHER = T::OWN_CHUNKS > 1 ? 2 : 1;
    const int column = T::own_column(), first = T::own_row(0), rows = piece.rows;
    const bool whole = piece.whole, gated = whole && is_gated(p);
    const auto own_row = [&](int i) { return min(first + i * T::ROW_STEP, rows - 1); };
    uint4 gates[T::OWN_CHUNKS] = {};
#pragma unroll
    for (int i = 0; i < T::OWN_CHUNKS; i++)
        if (gated)
            gates[i] =
                load_once<uint4>(gates_at(p, query_row(p, piece.first_row + own_row(i)), column));
    __syncthreads();
#pragma unroll
    for (int start = 0; start < T::OWN_CHUNKS; start += TOGETHER) {
        if (!any_lane(first + start * T::ROW_STEP < rows)) break;
        Octet x[TOGETHER];
        float2 totals[TOGETHER];
        float bounds[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
            totals[i] = join_parts<T>(sums, own_row(start + i), column, x[i]);
            bounds[i] = lane_max<PARTIAL_GROUP / 8>(x[i].largest_magnitude());
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
            const int row = first + (start + i) * T::ROW_STEP;
            if (row >= rows) break;
            const auto [total, reference] = totals[i];
            const ResultRow<T::COLUMNS> result(
                p, piece, row, total == 0 ? 0 : value_factor * fast_reciprocal(total), bounds[i]);
            if (gated) apply_gates(gates[start + i], x[i].value);
            result.store(column, x[i].value);
            if (!whole && column % PARTIAL_GROUP == 0)
                result.finish_partial(column / PARTIAL_GROUP, reference + __log2f(total));
        }
    }
}

} // namespace gqa

#endif
