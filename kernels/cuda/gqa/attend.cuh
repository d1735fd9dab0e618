// One warp's arithmetic, on mma.m16n8k16 with 16 query rows as its rows. Lane 4 g + t holds query
// rows g and g + 8, and of each eight tokens or columns those numbered 2 t and 2 t + 1.
//
// Warps that share query rows each score a part of the tile's tokens. After the block's barrier,
// each takes the softmax of them all and sums a part of the columns.
#ifndef DECODED_KERNELS_CUDA_GQA_ATTEND_CUH
#define DECODED_KERNELS_CUDA_GQA_ATTEND_CUH

#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/gqa/shared.cuh"

namespace gqa {

template <class T> class Attention {
  public:
    using Slot = typename Shared<T>::Slot;

    DEVICE Attention(const Params &p, Shared<T> &s, const Piece &piece) : s(s) {
#pragma unroll
        for (int h = 0; h < 2; h++)
            visible[h] = first_row < piece.rows ? piece.visible(p, min(row(h), piece.rows - 1)) : 0;
    }

    // False once the warp's rows see none of the tile.
    DEVICE bool sees_more() const { return any_lane(visible[1] > 0); }

    DEVICE void score(const Slot &keys) {
        // A lone sum would make every mma wait for the last.
        constexpr int CHAINS = OWN_EIGHTS == 1 ? 2 : 1, STEPS = T::FP8 ? 4 : 2;
        const uint32_t query = shared_address(&s.queries[first_row + lane % 16][lane / 16]);
        const uint32_t key = shared_address(&keys[8 * OWN_EIGHTS * sharer + lane % 8][lane / 8]);
        float dots[CHAINS][OWN_EIGHTS][4] = {};
#pragma unroll
        for (int part = 0; part < T::ROW_BYTES / 64; part++) {
            uint32_t a[STEPS][4];
#pragma unroll
            for (int i = 0; i < STEPS; i++) load_matrices(a[i], query + 32 * (STEPS * part + i));
#pragma unroll
            for (int j = 0; j < OWN_EIGHTS; j++) {
                uint32_t raw[4];
                load_matrices(raw, key + 8 * j * sizeof *keys + 64 * part);
#pragma unroll
                for (int i = 0; i < STEPS; i++) {
                    const uint2 b =
                        T::FP8 ? e4m3x4_to_f16(raw[i]) : uint2{raw[2 * i % 4], raw[2 * i % 4 + 1]};
                    mma_16x8x16<Half>(dots[i % CHAINS][j], a[i], b.x, b.y);
                }
            }
        }
        const float to_log2[2] = {s.to_log2[row(0)], s.to_log2[row(1)]};
#pragma unroll
        for (int j = 0; j < OWN_EIGHTS; j++) {
            float(&x)[4] = scores[j];
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[i] = (CHAINS > 1 ? dots[0][j][i] + dots[CHAINS - 1][j][i] : dots[0][j][i]) *
                       to_log2[i / 2];
            if constexpr (T::SHARERS > 1)
                shared_scores(OWN_EIGHTS * sharer + j) = {x[0], x[1], x[2], x[3]};
        }
    }

    DEVICE void add(const Slot &values) {
        if constexpr (T::SHARERS > 1) {
#pragma unroll
            for (int j = 0; j < EIGHTS; j++)
                reinterpret_cast<float4 &>(scores[j]) = shared_scores(j);
        }
        hide_later_tokens();
        move_references();
#pragma unroll
        for (int first = 0; first < T::TILE; first += 32) add_32_tokens(values, first);
    }

    // Leaves the sums and the totals in shared memory.
    DEVICE void finish(float value_factor) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float *own = s.sums.of[row(h)] + OWN_COLUMNS * sharer;
#pragma unroll
            for (int c = 0; c < OWN_COLUMNS / 8; c++) {
                if constexpr (T::FP8) { // see add_32_tokens
                    const int even = c / 2 * 2, i = 2 * h + c % 2;
                    *reinterpret_cast<float2 *>(own + 8 * even + 4 * t +
                                                2 * (c % 2)) = {sums[even][i], sums[even + 1][i]};
                } else {
                    *reinterpret_cast<float2 *>(own + 8 * c + 2 * t) = {sums[c][2 * h],
                                                                        sums[c][2 * h + 1]};
                }
            }
            const float total = weight_sums[2 * h];
            if (sharer == 0 && t == 0)
                s.totals[row(h)] = {total == 0 ? 0 : __fdividef(value_factor, total),
                                    references[h] + __log2f(total)};
        }
    }

  private:
    using Half = typename T::Half;
    static constexpr int EIGHTS = T::TILE / 8, OWN_EIGHTS = EIGHTS / T::SHARERS; // of tokens
    static constexpr int OWN_COLUMNS = T::COLUMNS / T::SHARERS;

    Shared<T> &s;
    const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, t = lane % 4;
    const int sharer = warp % T::SHARERS,
              first_row = T::ROW_WARPS > 1 ? warp / T::SHARERS *WARP_ROWS : 0;
    int visible[2]; // tokens, from this tile's first
    alignas(16) float scores[EIGHTS][4];
    float references[2] = {LOWEST_SCORE, LOWEST_SCORE};
    float sums[OWN_COLUMNS / 8][4] = {}, weight_sums[4] = {};

    DEVICE int row(int h) const { return first_row + 8 * h + lane / 4; }
    DEVICE float4 &shared_scores(int eight) const {
        return s.scores[first_row / WARP_ROWS * EIGHTS + eight][lane];
    }

    DEVICE void hide_later_tokens() {
        if (any_lane(visible[0] < T::TILE)) {
#pragma unroll
            for (int n = 0; n < 4 * EIGHTS; n++)
                if (n / 4 * 8 + n % 2 >= visible[n / 2 % 2] - 2 * t)
                    scores[n / 4][n % 4] = -INFINITY;
        }
        visible[0] -= T::TILE;
        visible[1] -= T::TILE;
    }

    DEVICE void move_references() {
        float moved[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float largest = -INFINITY;
#pragma unroll
            for (const auto &x : scores) largest = fmaxf(largest, fmaxf(x[2 * h], x[2 * h + 1]));
            moved[h] = moved_reference<Half>(references[h], lane_max<4>(largest));
        }
        if (!any_lane(moved[0] != references[0] || moved[1] != references[1])) return;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float shrink = fast_exp2(references[h] - moved[h]);
            references[h] = moved[h];
            weight_sums[2 * h] *= shrink;
#pragma unroll
            for (int n = 0; n < OWN_COLUMNS / 4; n++) sums[n / 2][2 * h + n % 2] *= shrink;
        }
    }

    // A product with ones sums the weights as they were rounded. ldmatrix moves fp8 values in
    // pairs of columns, so the even ones of each 16 go to one sum and the odd ones to the next.
    DEVICE void add_32_tokens(const Slot &values, int first) {
        uint32_t weights[2][4];
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const float *pair = &scores[first / 8 + n / 2][n % 2 * 2];
            weights[n / 4][n % 4] = pack_pair<Half>(fast_exp2(pair[0] - references[n % 2]),
                                                    fast_exp2(pair[1] - references[n % 2]));
        }
        constexpr uint32_t ONES = IS_BF16<Half> ? 0x3f803f80 : 0x3c003c00;
#pragma unroll
        for (const auto &step : weights) mma_16x8x16<Half>(weight_sums, step, ONES, ONES);

        constexpr int UNITS = T::ROW_BYTES / 16 / T::SHARERS;
        const uint32_t address = shared_address(&values[first + lane][UNITS * sharer]);
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            uint32_t raw[4];
            load_transposed_matrices(raw, address + 16 * unit);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if constexpr (T::FP8) {
                    const uint2 low = e4m3x4_to_f16(__byte_perm(raw[2 * i], 0, 0x3120));
                    const uint2 high = e4m3x4_to_f16(__byte_perm(raw[2 * i + 1], 0, 0x3120));
                    mma_16x8x16<Half>(sums[2 * unit], weights[i], low.x, high.x);
                    mma_16x8x16<Half>(sums[2 * unit + 1], weights[i], low.y, high.y);
                } else {
                    mma_16x8x16<Half>(sums[unit], weights[i], raw[2 * i], raw[2 * i + 1]);
                }
            }
        }
    }
};

} // namespace gqa

#endif
