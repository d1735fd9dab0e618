// How the query rows of a GQA block go to and from memory.
#ifndef DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH
#define DECODED_KERNELS_GPU_ATTENTION_GQA_ROWS_CUH

#include "kernels/gpu/attention/results.cuh"

#include <algorithm>

namespace gqa {

// A *chunk* is eight columns. Of every ROW_STEP-th row a thread has a *run* of up to four chunks,
// which share its addresses. The GROUP_LANES threads of a partial's group take its chunks in turn.
// A row's result comes in PARTS parts, each over some of the piece's cache rows.
template <int COLUMNS_, int ROWS_, int THREADS_, int PARTS_ = 1> struct Rows {
    static constexpr int COLUMNS = COLUMNS_, ROWS = ROWS_, THREADS = THREADS_, PARTS = PARTS_;
    static constexpr int CHUNKS = COLUMNS / 8, RUN = std::min(divide_up(ROWS * CHUNKS, THREADS), 4);
    static constexpr int GROUP_LANES = PARTIAL_GROUP / 8 / RUN, ROW_LANES = CHUNKS / RUN;
    static constexpr int ROW_STEP = THREADS / ROW_LANES, OWN_ROWS = divide_up(ROWS, ROW_STEP);
    static constexpr int COLUMN_STEP = 8 * GROUP_LANES; // within a run

    struct alignas(16) Sums {
        float of[PARTS][ROWS][COLUMNS + (PARTS > 1 ? 4 : 8)]; // spread over the banks
        float2 totals[PARTS][ROWS]; // the sum of the weights, and the score whose weight is 1
    };

    DEVICE static uint32_t thread() { return this_thread() % THREADS; }

    // Of a thread's first chunk.
    struct Start {
        const uint32_t thread = Rows::thread();
        const int row = thread / ROW_LANES;
        const int column =
            thread % ROW_LANES / GROUP_LANES * PARTIAL_GROUP + thread % GROUP_LANES * 8;
    };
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
    const typename T::Start start;
    const int column = start.column, rows = piece.rows;
    const bool whole = piece.whole, gated = whole && is_gated(p);
    uint4 gates[T::RUN] = {};
    const auto load_gates = [&](int row) {
        if (!gated || row >= rows) return;
        const char *first = gates_at(p, query_row(p, piece.first_row + row), column);
#pragma unroll
        for (int i = 0; i < T::RUN; i++)
            gates[i] = load_once<uint4>(first + 2 * T::COLUMN_STEP * i);
    };
    load_gates(start.row);
    __syncthreads();
#pragma unroll 1
    for (int row = start.row; any_lane(row < rows); row += T::ROW_STEP) {
        Octet x[T::RUN];
        float2 totals;
        float bound = 0;
#pragma unroll
        for (int i = 0; i < T::RUN; i++)
            totals = join_parts<T>(sums, min(row, rows - 1), column + T::COLUMN_STEP * i, x[i]);
        if (!whole) {
#pragma unroll
            for (const Octet &chunk : x) bound = fmaxf(bound, chunk.largest_magnitude());
            bound = lane_max<T::GROUP_LANES>(bound);
        } else if (gated) {
#pragma unroll
            for (int i = 0; i < T::RUN; i++) apply_gates(gates[i], x[i].value);
        }
        if (T::OWN_ROWS > 1) load_gates(row + T::ROW_STEP);
        if (row < rows) {
            const auto [total, reference] = totals;
            const ResultRow<T::COLUMNS> result(
                p, piece, row, total == 0 ? 0 : value_factor * fast_reciprocal(total), bound);
#pragma unroll
            for (int i = 0; i < T::RUN; i++) result.store(column + T::COLUMN_STEP * i, x[i].value);
            if (!whole && column % PARTIAL_GROUP == 0)
                result.finish_partial(column / PARTIAL_GROUP, reference + __log2f(total));
        }
        if (T::OWN_ROWS == 1) break;
    }
}

} // namespace gqa

#endif
