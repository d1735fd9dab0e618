// The wide kernel's two accumulators: a tile's values, transposed, times the scorer's weights.
//
// Their eight warps own 64 columns each. Lane 4 g + t holds columns 8 g to 8 g + 7 of those, two in
// each of four wgmma, for query rows 2 t and 2 t + 1 of each eight. Of a step's tokens it loads t,
// t + 4, t + 8 and t + 12.
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_ACCUMULATE_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_ACCUMULATE_CUH

#include "kernels/cuda/mla/wide/shared.cuh"

namespace mla::wide {

template <class S> class Accumulator : Place {
  public:
    DEVICE Accumulator(const Params &p, S &s, int half)
        : p(p), s(s), column(half * MLA_VALUE / 2 + warp * CHUNK + 8 * g) {}

    DEVICE void run() {
        clear();
#pragma unroll 1
        for (;; messages.advance()) {
            s.mail.wait_until_full(messages);
            const auto kind = static_cast<Kind>(
                __shfl_sync(ALL_LANES, static_cast<int>(s.kinds[messages.slot]), 0));
            if (kind == Kind::RESCALE_THEN_WEIGHTS) rescale();
            if (kind <= Kind::RESCALE_THEN_WEIGHTS) add_tile();
            if (kind == Kind::END_OF_PIECE) store_results();
            s.mail.release(messages);
            if (kind == Kind::END_OF_WINDOW && !s.schedule.template next_window<false>(p)) return;
        }
    }

  private:
    using Format = typename S::Format;
    using Raw = typename Format::RawValues;
    static constexpr int ROWS = S::ROWS, MY_ROWS = ROWS / 4;
    static constexpr int BATCH = 2; // wgmma to a commit: the next two are widened while these run

    const Params &p;
    S &s;
    const int column;
    Ring<S::STAGES> tiles;
    Ring<MESSAGES> messages;
    float sums[4][2 * MY_ROWS];
    alignas(8) __half2 factors[2];

    DEVICE int row(int i) const { return i / 2 * 8 + 2 * t + i % 2; }
    DEVICE float &sum(int i, int c) { return sums[c / 2][i / 2 * 4 + c % 2 * 2 + i % 2]; }

    DEVICE void clear() {
#pragma unroll
        for (int i = 0; i < 8 * MY_ROWS; i++) sum(i / 8, i % 8) = 0;
    }

    DEVICE void rescale() {
#pragma unroll
        for (int i = 0; i < 8 * MY_ROWS; i++)
            sum(i / 8, i % 8) *= s.rescale[messages.slot][row(i / 8)];
    }

    DEVICE void load_step(Raw (&raw)[4], int step) {
        if constexpr (S::SCALED) {
            const int block = column / (MLA_VALUE / Format::VALUE_SCALES);
            const __half *mine = s.scales[tiles.slot].value_factor[block] + STEP * step + 4 * t;
            reinterpret_cast<uint2 &>(factors) = load_shared_8(shared_address(mine));
        }
        const uint32_t first = shared_address(s.tiles[tiles.slot]) + S::row_offset(t);
#pragma unroll
        for (int u = 0; u < 4; u++)
            raw[u] = Format::load_values(first + S::row_offset(STEP * step + 4 * u), column);
    }

    DEVICE void widen_part(const Raw (&raw)[4], int part, uint32_t (&values)[4]) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint2 pairs = Format::widen_values(raw[2 * h], raw[2 * h + 1], part);
            if constexpr (S::SCALED) {
                multiply(pairs.x, factors[h]);
                multiply(pairs.y, factors[h]);
            }
            values[2 * h] = pairs.x;
            values[2 * h + 1] = pairs.y;
        }
        pin(values);
    }

    // The scorer has seen the tile arrive, so there is no need to wait for it.
    DEVICE void add_tile() {
        const uint64_t weights = describe(s.messages[messages.slot].weights);
        Raw raw[4];
        load_step(raw, 0);
#pragma unroll
        for (auto &part : sums) pin(part);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t values[4][4];
#pragma unroll
            for (int first = 0; first < 4; first += BATCH) {
#pragma unroll
                for (int m = first; m < first + BATCH; m++) widen_part(raw, m, values[m]);
                wgmma_begin();
#pragma unroll
                for (int m = first; m < first + BATCH; m++)
                    wgmma<__half, Lines::ACROSS_K>(sums[m], values[m],
                                                   advance<ROWS>(weights, step));
                wgmma_commit();
                if (first + BATCH == 4) {
                    if (step + 1 < STEPS) load_step(raw, step + 1);
                    arrive_as_warp(s.step_free[tiles.slot][step]);
                }
                wgmma_wait<1>();
            }
        }
        wgmma_wait<0>();
#pragma unroll
        for (auto &part : sums) pin(part);
        tiles.advance();
    }

    DEVICE void store_results() {
        const auto &end = s.messages[messages.slot].end;
        const bool whole = end.whole;
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            float x[8], bound = 0;
#pragma unroll
            for (int c = 0; c < 8; c++) {
                x[c] = sum(i, c);
                bound = fmaxf(bound, fabsf(x[c]));
            }
            if (!whole) {
#pragma unroll
                for (int distance = 4; distance < WARP_SIZE; distance *= 2)
                    bound = fmaxf(bound, lane_xor(bound, distance));
            }
            const RowEnd own = end.rows[row(i)];
            if (!own.place) continue;
            __builtin_assume(__isGlobal(own.place));
            const ResultRow<MLA_VALUE> result(p, own.place, whole, own.factor, bound);
            result.store(column, x);
            if (!whole && g == 0) result.finish_partial(column / PARTIAL_GROUP, own.log2_sum);
        }
        clear();
    }
};

} // namespace mla::wide

#endif
