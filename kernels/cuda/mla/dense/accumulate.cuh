// The dense kernel's two accumulators: the scorer's weights times one side of a tile's values.
//
// Lane 4 g + t of warp w holds query rows 16 w + g and 16 w + g + 8, and of each eight columns the
// columns 2 t and 2 t + 1.
#ifndef DECODED_KERNELS_CUDA_MLA_DENSE_ACCUMULATE_CUH
#define DECODED_KERNELS_CUDA_MLA_DENSE_ACCUMULATE_CUH

#include "kernels/cuda/mla/dense/shared.cuh"

namespace mla::dense {

template <class Half> class Accumulator : Visitor {
  public:
    DEVICE Accumulator(const Params &p, Shared &s, int side) : Visitor(p, s), side(side) {}

    DEVICE void run() {
        do {
            for (; receive() == Kind::QUERIES; pass_on()) {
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

    // Exchanges word j of lane t with word t of lane j, among four lanes.
    DEVICE static uint4 transpose(uint4 words, int t) {
        const auto trade = [&](uint32_t &low, uint32_t &high, int bit) {
            const uint32_t taken = lane_xor(t & bit ? low : high, bit);
            low = t & bit ? taken : low;
            high = t & bit ? high : taken;
        };
        trade(words.x, words.y, 1), trade(words.z, words.w, 1);
        trade(words.x, words.z, 2), trade(words.y, words.w, 2);
        return words;
    }

    DEVICE void store_results() {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Place at;
            const RowEnd end = tail().ends[at.row(h)];
            if (!any_lane(end.place)) return;
            const bool whole = header().whole;
            float bounds[2] = {};
#pragma unroll
            for (int i = 0; i < 16 * HALF_SLABS; i++)
                bounds[i % 2] = fmaxf(bounds[i % 2], fabsf(sum(i / 16, h, i % 16)));
            const ResultRow<MLA_VALUE> result(p, end.place, whole, end.factor,
                                              lane_max<4>(fmaxf(bounds[0], bounds[1])));
#pragma unroll
            for (int run = 0; run < 2 * HALF_SLABS; run++) {
                float x[8];
#pragma unroll
                for (int i = 0; i < 8; i++) x[i] = sum(run / 2, h, run % 2 * 8 + i);
                const uint4 packed = transpose(result.pack(x), at.t);
                if (end.place) result.store(side * MLA_VALUE / 2 + 32 * run + 8 * at.t, packed);
            }
            if (end.place && !whole) result.finish_partial(side * HALF_SLABS + at.t, end.log2_sum);
        }
    }
};

} // namespace mla::dense

#endif
