// One warp's arithmetic for 8 to 32 query rows, on mma.m16n8k16. The cache is the A operand, so
// that eight query rows cost half of what 16 do. Lane 4 g + t holds query rows 2 t and 2 t + 1 of
// each eight, and of each 16 tokens or columns two that belong to g.
#ifndef DECODED_KERNELS_CUDA_GQA_ATTEND_FEW_CUH
#define DECODED_KERNELS_CUDA_GQA_ATTEND_FEW_CUH

#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/gqa/shared.cuh"

namespace gqa {

template <class T> class FewRows {
  public:
    using Slot = typename Shared<T>::Slot;

    DEVICE FewRows(const Params &p, Shared<T> &s, const Piece &piece)
        : s(s), end(T::APART || first_row >= piece.rows
                        ? 0
                        : piece.visible(p, min(first_row + T::GROUP_ROWS, piece.rows) - 1)) {
#pragma unroll
        for (float &x : references) x = LOWEST_SCORE;
    }

    // False once the warp's rows see none of the tile.
    DEVICE bool sees_more() const { return any_lane(position < end); }

    DEVICE void score(const Slot &keys) {
        // With few sums, every mma would wait for the last.
        constexpr int CHAINS = SIXTEENS * EIGHTS == 1 ? 4 : SIXTEENS * EIGHTS <= 4 ? 2 : 1;
        const uint32_t query = shared_address(&s.queries[first_row + lane % 8][lane / 8]);
        const uint32_t key = shared_address(&keys[first_token + lane % 16][lane / 16]);
        float dots[CHAINS][SIXTEENS][EIGHTS][4] = {};
#pragma unroll
        for (int part = 0; part < T::COLUMNS / 32; part++) {
            uint32_t b[EIGHTS][4];
#pragma unroll
            for (int e = 0; e < EIGHTS; e++)
                load_matrices(b[e], query + 8 * e * sizeof *s.queries + 64 * part);
#pragma unroll
            for (int j = 0; j < SIXTEENS; j++) {
                uint32_t a[2][4];
                load_keys(a, key + 16 * j * sizeof *keys + part * 32 * T::ROW_BYTES / T::COLUMNS);
#pragma unroll
                for (int n = 0; n < 2 * EIGHTS; n++)
                    mma_16x8x16<Half>(dots[(2 * part + n % 2) % CHAINS][j][n / 2], a[n % 2],
                                      b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
            }
        }
        for_each_score([&](float &x, int i, int token) {
            const auto dot = [&](int c) {
                return dots[c][token / 16][i / 2][token / 8 % 2 * 2 + i % 2];
            };
            x = dot(0);
            if constexpr (CHAINS >= 2) x += dot(1);
            if constexpr (CHAINS == 4) x += dot(2) + dot(3);
            x *= s.to_log2[row(i)];
        });
        if (any_lane(s.visible[first_row] - position < T::TILE))
            for_each_score([&](float &x, int i, int token) {
                if (token >= s.visible[row(i)] - position - g) x = -INFINITY;
            });
        position += T::STRIDE;
    }

    DEVICE void add(const Slot &values) {
        move_references();
#pragma unroll
        for (int j = 0; j < SIXTEENS; j++) add_16_tokens(values, j);
    }

    // Leaves the warp's part of the results in shared memory.
    DEVICE void finish(int) const {
        const int part = T::part();
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            float *own = s.sums.of[part][row(i)];
#pragma unroll
            for (int c = 0; c < BLOCKS; c++) {
                const float first = sums[c][i / 2][i % 2], second = sums[c][i / 2][2 + i % 2];
                if constexpr (T::FP8)
                    *reinterpret_cast<float2 *>(own + 16 * c + 2 * g) = {first, second};
                else
                    own[16 * c + g] = first, own[16 * c + g + 8] = second;
            }
            if (g == 0) s.sums.totals[part][row(i)] = {sums[BLOCKS][i / 2][i % 2], references[i]};
        }
    }

  private:
    using Half = typename T::Half;
    static constexpr int EIGHTS = T::GROUP_ROWS / 8, OWN_ROWS = 2 * EIGHTS; // of query rows
    static constexpr int SIXTEENS = T::TILE / 16, BLOCKS = T::COLUMNS / 16;

    Shared<T> &s;
    const int lane = T::lane(), g = lane / 4;
    const int first_row = T::group() * T::GROUP_ROWS,
              first_token = T::APART ? 0 : T::part() * T::TILE;
    const int end;                      // of what its rows see, unless the warps are apart
    int position = T::part() * T::TILE; // of the next tile, in the piece
    bool fresh = true;
    float scores[OWN_ROWS][2 * SIXTEENS], references[OWN_ROWS];
    float sums[BLOCKS + 1][EIGHTS][4] = {}; // the last is for a column of ones

    DEVICE int row(int i) const { return first_row + i / 2 * 8 + lane % 4 * 2 + i % 2; }

    // Calls visit(score, i, token) for query row `row(i)` and token g + `token`.
    template <class Visit> DEVICE void for_each_score(Visit visit) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
#pragma unroll
            for (int n = 0; n < 2 * SIXTEENS; n++) visit(scores[i][n], i, 8 * n);
    }

    // 32 columns of 16 tokens.
    DEVICE static void load_keys(uint32_t (&a)[2][4], uint32_t address) {
        load_matrices(a[1], address + (T::FP8 ? 0 : 32));
        if constexpr (!T::FP8) {
            load_matrices(a[0], address);
        } else {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint2 upper = e4m3x4_to_f16(a[1][2 * i]),
                            lower = e4m3x4_to_f16(a[1][2 * i + 1]);
                a[i][0] = upper.x, a[i][1] = lower.x, a[i][2] = upper.y, a[i][3] = lower.y;
            }
        }
    }

    // Likewise, transposed. ldmatrix moves fp8 values in pairs, so a lane gets columns 2 g and
    // 2 g + 1 of each 16, and otherwise g and g + 8.
    DEVICE static void load_values(uint32_t (&a)[2][4], uint32_t address) {
        load_transposed_matrices(a[1], address + (T::FP8 ? 0 : 32));
        if constexpr (!T::FP8) {
            load_transposed_matrices(a[0], address);
        } else {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint2 early = e4m3x4_to_f16(__byte_perm(a[1][i], 0, 0x3120));
                const uint2 late = e4m3x4_to_f16(__byte_perm(a[1][2 + i], 0, 0x3120));
                a[i][0] = early.x, a[i][1] = early.y, a[i][2] = late.x, a[i][3] = late.y;
            }
        }
    }

    DEVICE void move_references() {
        float largest[OWN_ROWS];
#pragma unroll
        for (float &x : largest) x = -INFINITY;
        for_each_score([&](float x, int i, int) { largest[i] = fmaxf(largest[i], x); });
        bool moves = false;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            moves |= moved_reference<Half>(references[i], largest[i]) != references[i];
        if (any_lane(moves)) {
            float shrink[OWN_ROWS];
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++) {
#pragma unroll
                for (int mask = 4; mask < WARP_SIZE; mask *= 2)
                    largest[i] = fmaxf(largest[i], lane_xor(largest[i], mask));
                const float moved = moved_reference<Half>(references[i], largest[i]);
                shrink[i] = fast_exp2(references[i] - moved);
                references[i] = moved;
            }
            if (!fresh) {
#pragma unroll
                for (auto &block : sums)
#pragma unroll
                    for (int n = 0; n < 4 * EIGHTS; n++)
                        block[n / 4][n % 4] *= shrink[n / 4 * 2 + n % 2];
            }
        }
        fresh = false;
    }

    DEVICE void add_16_tokens(const Slot &values, int j) {
        uint32_t weights[EIGHTS][2];
#pragma unroll
        for (int n = 0; n < 2 * EIGHTS; n++) {
            const auto weight = [&](int i) {
                return fast_exp2(scores[i][2 * j + n % 2] - references[i]);
            };
            weights[n / 2][n % 2] =
                transpose_matrix(pack_pair<Half>(weight(n / 2 * 2), weight(n / 2 * 2 + 1)));
        }
        const auto add_block = [&](int c, const uint32_t(&a)[4]) {
#pragma unroll
            for (int e = 0; e < EIGHTS; e++)
                mma_16x8x16<Half>(sums[c][e], a, weights[e][0], weights[e][1]);
        };
        const uint32_t address =
            shared_address(&values[first_token + 16 * j + lane % 8 + lane / 16 * 8][lane / 8 % 2]);
#pragma unroll
        for (int c = 0; c < BLOCKS; c += 2) {
            uint32_t a[2][4];
            load_values(a, address + c * 16 * T::ROW_BYTES / T::COLUMNS);
            add_block(c, a[0]);
            add_block(c + 1, a[1]);
        }
        add_block(BLOCKS, {ONES<Half>, ONES<Half>, ONES<Half>, ONES<Half>});
    }
};

} // namespace gqa

#endif
