// The dense kernel's two accumulators: the scorer's weights times one side of a tile's values.
//
// Lane 4 g + t of warp w holds query rows 16 w + g and 16 w + g + 8, and of each eight columns the
// columns 2 t and 2 t + 1.
#ifndef DECODED_KERNELS_CUDA_MLA_DENSE_ACCUMULATE_CUH
#define DECODED_KERNELS_CUDA_MLA_DENSE_ACCUMULATE_CUH

#include "kernels/cuda/mla/dense/shared.cuh"
#include "kernels/gpu/attention/results.cuh"

namespace mla::dense {

template <class Half> class Accumulator : Visitor {
  public:
    DEVICE Accumulator(const Params &p, Shared &s, int side) : Visitor(p, s), side(side) {}

    DEVICE void run() {
        do {
            for (; receive() == Kind::QUERIES; pass_on()) {
                if (at.lane == 0) s.pieces[side][at.warp] = header().piece;
                for_each_sum([](float &x, int) { x = 0; });
                for (pass_on(); receive() == Kind::TILE; pass_on()) add_tile();
                store_results();
            }
            pass_on();
        } while (s.schedule.next_window<false>(p));
    }

  private:
    static constexpr int SLAB_SUMS = 32;
    static_assert(Slab::COLUMNS == PARTIAL_GROUP);

    const int side;
    const Place at;
    float sums[HALF_SLABS / 2][2 * SLAB_SUMS]; // a wgmma takes two slabs

    DEVICE Kind receive() const { return Visitor::receive(barriers().scored); }
    DEVICE void pass_on() { Visitor::pass_on(barriers().summed[side]); }

    DEVICE float &sum(int slab, int h, int i) {
        return sums[slab / 2][slab % 2 * SLAB_SUMS + i / 2 * 4 + 2 * h + i % 2];
    }

    template <class Visit> DEVICE void for_each_sum(Visit visit) {
#pragma unroll
        for (int i = 0; i < HALF_SLABS * SLAB_SUMS; i++)
            visit(sum(i / SLAB_SUMS, i % 2, i % SLAB_SUMS / 2), i % 2);
    }

    DEVICE void add_tile() {
        const float shrink[2] = {header().shrink[at.row(0)], header().shrink[at.row(1)]};
        if (any_lane(shrink[0] != 1 || shrink[1] != 1))
            for_each_sum([&](float &x, int h) { x *= shrink[h]; });

        // The tensor cores would idle during the next softmax, so this side is kept for then.
        if (side == BACK) s.barriers[next().slot].multiplied.wait(next().parity);
        const uint64_t weights = tail().weights.describe();
        const uint64_t values = half(side)->describe();
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < Slab::STEPS; step++) {
#pragma unroll
            for (int pair = 0; pair < HALF_SLABS / 2; pair++)
                wgmma<Half, Lines::ALONG_K, Lines::ACROSS_K>(
                    sums[pair], weights + Slab::offset(0, 0, step),
                    values + Slab::offset(2 * pair, 16 * step, 0));
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
    }

    // Exchanges pair j of lane t with pair t of lane j, among four lanes.
    DEVICE static void transpose_pairs(float (&x)[8], int t) {
#pragma unroll
        for (int bit = 1; bit < 4; bit *= 2) {
            const bool upper = t & bit;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (i & 2 * bit) continue;
                const float low = x[i], high = x[i | 2 * bit];
                const float taken = lane_xor(upper ? low : high, bit);
                x[i] = upper ? taken : low;
                x[i | 2 * bit] = upper ? high : taken;
            }
        }
    }

    DEVICE void store_results() {
#pragma unroll
        for (int i = 0; i < 2 * HALF_SLABS; i++) store_slab(i / 2, i % 2);
    }

    DEVICE void store_slab(int slab, int h) {
        const Place at;
        const Piece &piece = s.pieces[side][at.warp];
        float runs[2][8], bound = 0;
#pragma unroll
        for (int i = 0; i < 16; i++) {
            runs[i / 8][i % 8] = sum(slab, h, i);
            bound = fmaxf(bound, fabsf(sum(slab, h, i)));
        }
        bound = fmaxf(bound, lane_xor(bound, 1));
        bound = fmaxf(bound, lane_xor(bound, 2));
#pragma unroll
        for (auto &run : runs) transpose_pairs(run, at.t);

        const int row = at.row(h), group = side * HALF_SLABS + slab;
        if (row >= piece.rows) return;
        const Total total = tail().totals[row];
        const ResultRow<MLA_VALUE> result(p, piece, row, total.factor, bound);
#pragma unroll
        for (int run = 0; run < 2; run++)
            result.store(PARTIAL_GROUP * group + 32 * run + 8 * at.t, runs[run]);
        if (at.t == 0) result.finish(p, piece, row, group, total.log2_sum);
    }
};

} // namespace mla::dense

#endif
