// One warp's arithmetic in a prompt, on mma.m16n8k16 with 16 query rows as its rows. Lane 4 g + t
// holds query rows g and g + 8, and of each eight tokens or columns those numbered 2 t and 2 t + 1.
#ifndef DECODED_KERNELS_CUDA_GQA_ATTEND_MANY_CUH
#define DECODED_KERNELS_CUDA_GQA_ATTEND_MANY_CUH

#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/gqa/shared.cuh"

namespace gqa {

template <class T> class ManyRows {
  public:
    using Slot = typename Shared<T>::Slot;

    DEVICE ManyRows(const Params &p, Shared<T> &s, const Piece &piece) : s(s) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int seen = piece.visible(p, min(row(h), piece.rows - 1));
            visible[h] = first_row < piece.rows ? seen : 0;
        }
    }

    // False once the warp's rows see none of the tile.
    DEVICE bool sees_more() const { return any_lane(visible[1] > 0); }

    DEVICE void score(const Slot &keys) {
        constexpr int STEPS = T::FP8 ? 4 : 2;
        const uint32_t query = shared_address(&s.queries[first_row + lane % 16][lane / 16]);
        const uint32_t key = shared_address(&keys[lane % 8][lane / 8]);
        float dots[EIGHTS][4] = {};
#pragma unroll
        for (int part = 0; part < T::ROW_BYTES / 64; part++) {
            uint32_t a[STEPS][4];
#pragma unroll
            for (int i = 0; i < STEPS; i++) load_matrices(a[i], query + 32 * (STEPS * part + i));
#pragma unroll
            for (int j = 0; j < EIGHTS; j++) {
                uint32_t raw[4];
                load_matrices(raw, key + 8 * j * sizeof *keys + 64 * part);
#pragma unroll
                for (int i = 0; i < STEPS; i++) {
                    const uint2 b =
                        T::FP8 ? e4m3x4_to_f16(raw[i]) : uint2{raw[2 * i % 4], raw[2 * i % 4 + 1]};
                    mma_16x8x16<Half>(dots[j], a[i], b.x, b.y);
                }
            }
        }
        const float to_log2[2] = {s.to_log2[row(0)], s.to_log2[row(1)]};
#pragma unroll
        for (int n = 0; n < 4 * EIGHTS; n++)
            scores[n / 4][n % 4] = dots[n / 4][n % 4] * to_log2[n / 2 % 2];
    }

    DEVICE void add(const Slot &values) {
        hide_later_tokens();
        move_references();
#pragma unroll
        for (int first = 0; first < T::TILE; first += 16) add_16_tokens(values, first);
    }

    // Leaves the warp's results in shared memory.
    DEVICE void finish(int rows) const {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            if (first_row + 8 * h >= rows) break;
            float *own = s.sums.of[0][row(h)];
#pragma unroll
            for (int c = 0; c < T::CHUNKS; c++) {
                const int even = c / 2 * 2, i = 2 * h + c % 2; // see add_16_tokens
                if constexpr (T::FP8)
                    *reinterpret_cast<float2 *>(own + 8 * even + 4 * t +
                                                2 * (c % 2)) = {sums[even][i], sums[even + 1][i]};
                else
                    *reinterpret_cast<float2 *>(own + 8 * c + 2 * t) = {sums[c][2 * h],
                                                                        sums[c][2 * h + 1]};
            }
            if (t == 0) s.sums.totals[0][row(h)] = {weight_sums[2 * h], references[h]};
        }
    }

  private:
    using Half = typename T::Half;
    static constexpr int EIGHTS = T::TILE / 8; // of tokens

    Shared<T> &s;
    const int lane = T::lane(), t = lane % 4, first_row = T::warp() * WARP_ROWS;
    int visible[2]; // tokens, from this tile's first
    bool fresh = true;
    float scores[EIGHTS][4];
    float references[2] = {LOWEST_SCORE, LOWEST_SCORE};
    float sums[T::CHUNKS][4] = {}, weight_sums[4] = {};

    DEVICE int row(int h) const { return first_row + 8 * h + lane / 4; }

    DEVICE void hide_later_tokens() {
        if (any_lane(visible[0] < T::TILE)) {
#pragma unroll
            for (int n = 0; n < 4 * EIGHTS; n++)
                if (n / 4 * 8 + n % 2 >= visible[n / 2 % 2] - 2 * t)
                    scores[n / 4][n % 4] = -INFINITY;
        }
        visible[0] -= T::STRIDE;
        visible[1] -= T::STRIDE;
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
        if (fresh) { // there is nothing to shrink yet
            references[0] = moved[0];
            references[1] = moved[1];
            fresh = false;
        }
        if (!any_lane(moved[0] != references[0] || moved[1] != references[1])) return;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const float shrink = fast_exp2(references[h] - moved[h]);
            references[h] = moved[h];
            weight_sums[2 * h] *= shrink;
#pragma unroll
            for (int n = 0; n < T::COLUMNS / 4; n++) sums[n / 2][2 * h + n % 2] *= shrink;
        }
    }

    // ldmatrix moves fp8 values in
    // pairs of columns, so the even ones of each 16 go to one sum and the odd ones to the next.
    DEVICE void add_16_tokens(const Slot &values, int first) {
        uint32_t weights[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const float *pair = &scores[first / 8 + n / 2][n % 2 * 2];
            weights[n] = pack_pair<Half>(fast_exp2(pair[0] - references[n % 2]),
                                         fast_exp2(pair[1] - references[n % 2]));
        }
        mma_16x8x16<Half>(weight_sums, weights, ONES<Half>, ONES<Half>);

        const uint32_t address = shared_address(&values[first + lane % 16][lane / 16]);
#pragma unroll
        for (int units = 0; units < T::ROW_BYTES / 16; units += 2) {
            uint32_t raw[4];
            load_transposed_matrices(raw, address + 16 * units);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                if constexpr (T::FP8) {
                    const uint2 low = e4m3x4_to_f16(__byte_perm(raw[2 * i], 0, 0x3120));
                    const uint2 high = e4m3x4_to_f16(__byte_perm(raw[2 * i + 1], 0, 0x3120));
                    mma_16x8x16<Half>(sums[2 * (units + i)], weights, low.x, high.x);
                    mma_16x8x16<Half>(sums[2 * (units + i) + 1], weights, low.y, high.y);
                } else {
                    mma_16x8x16<Half>(sums[units + i], weights, raw[2 * i], raw[2 * i + 1]);
                }
            }
        }
    }
};

} // namespace gqa

#endif
