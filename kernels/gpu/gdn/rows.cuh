// ROWS * 32 rows of a state in the registers of 256 threads, for arithmetic without matrix cores.
// Thread t holds rows t / 8, + 32, ... and of each the quads t % 8, + 8, ...
#ifndef DECODED_KERNELS_GPU_GDN_ROWS_CUH
#define DECODED_KERNELS_GPU_GDN_ROWS_CUH

#include "kernels/gpu/gdn/head.cuh"

namespace gdn {

constexpr int ROW_THREADS = 256, ROW_LANES = 8, ROW_STEP = ROW_THREADS / ROW_LANES;

// In shared memory.
struct alignas(16) Vector {
    float value[GDN_HEAD];
};

template <bool F32, int ROWS = GDN_HEAD / ROW_STEP> struct Rows {
    static constexpr int QUADS = GDN_HEAD / 4 / ROW_LANES;
    int first; // of the block's rows
    Quad quads[ROWS][QUADS];

    DEVICE explicit Rows(int first_ = 0) : first(first_) {}

    DEVICE int row(int i) const { return first + threadIdx.x / ROW_LANES + i * ROW_STEP; }
    static DEVICE int column(int j) { return 4 * (threadIdx.x % ROW_LANES + j * ROW_LANES); }

    template <class Visit> DEVICE void each(Visit visit) {
#pragma unroll
        for (int j = 0; j < QUADS; j++)
#pragma unroll
            for (int i = 0; i < ROWS; i++) visit(quads[i][j], i, column(j));
    }

    // Of the thread's first quad in each row.
    struct Lines {
        char *of[ROWS];
    };
    DEVICE Lines lines(const Head &head, int slot) const {
        Lines found;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            found.of[i] = head.line(head.call.state, slot, row(i)) + column(0) * (F32 ? 4 : 2);
            pin(found.of[i]);
        }
        return found;
    }

    // `widen` must follow, and waits for the loads.
    DEVICE void load(const Head &head, int slot) {
        const Lines from = lines(head, slot);
        each([&](Quad &quad, int i, int at) { quad.load<F32>(from.of[i], at - column(0)); });
    }
    DEVICE void widen(const Head &head) {
        each([&](Quad &quad, int, int) { quad.widen<F32>(head.call.state.dtype); });
    }
    DEVICE void store(const Head &head, int slot) {
        const dcd_dtype dtype = head.call.state.dtype;
        const Lines to = lines(head, slot);
        each([&](Quad &quad, int i, int at) { quad.store<F32>(dtype, to.of[i], at - column(0)); });
    }

    // Each row's dot product with x, in all its lanes.
    DEVICE void multiply(const Vector &x, float (&sums)[ROWS]) {
#pragma unroll
        for (float &sum : sums) sum = 0;
        each([&](Quad &quad, int i, int at) {
#pragma unroll
            for (int c = 0; c < 4; c++) sums[i] = fmaf(quad.value[c], x.value[at + c], sums[i]);
        });
#pragma unroll
        for (float &sum : sums) sum = lane_sum<ROW_LANES>(sum);
    }

    // S = decay * S + u k^T
    DEVICE void update(float decay, const float (&u)[ROWS], const Vector &k) {
        each([&](Quad &quad, int i, int at) {
#pragma unroll
            for (int c = 0; c < 4; c++)
                quad.value[c] = fmaf(u[i], k.value[at + c], quad.value[c] * decay);
        });
    }
};

} // namespace gdn

#endif
