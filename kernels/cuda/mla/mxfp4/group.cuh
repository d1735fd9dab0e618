// One warpgroup of the mxfp4 kernel, which takes its tiles all the way from codes to sums.
//
// Both products are transposed, so that the 16 query rows are wgmma's N dimension. Of each eight of
// them, lane 4 g + t holds rows 2 t and 2 t + 1 in its scores and in its sums alike. In warp w it
// has tokens 16 w + g and 16 w + g + 8, and widens block t of each quarter and word t of each tail
// block.
#ifndef DECODED_KERNELS_CUDA_MLA_MXFP4_GROUP_CUH
#define DECODED_KERNELS_CUDA_MLA_MXFP4_GROUP_CUH

#include "kernels/cuda/mla/mxfp4/load.cuh"
#include "kernels/cuda/mla/scores.cuh"
#include "kernels/cuda/parts/tiles.cuh"

namespace mla::mxfp4 {

constexpr int ROWS = 16, SLABS = MLA_VALUE / Slab::COLUMNS;
using Queries = Block[MLA_KEY / 8][ROWS / 8]; // lines run along the columns

// A group's part of a piece's result.
struct alignas(16) Share {
    float sums[ROWS][MLA_VALUE + 4];
    float weight_sums[ROWS][GROUP_WARPS];
    float references[ROWS];
};

struct GroupShared {
    union {
        // Slab i holds step i of each quarter of the keys, so warp w sums quarter w.
        Slab values[SLABS];
        Share share;
    };
    Block weights[TILE / 8][ROWS / 8]; // lines run along the query rows
    float tops[ROWS][GROUP_WARPS];
};

class Group {
  public:
    DEVICE Group(const Params &p, GroupShared &s, Landing &landing, int number)
        : p(p), s(s), landing(landing), number(number) {}

    // `scales` take each query row's dot products to scores. Leaves the group's Share.
    DEVICE void attend(const Piece &piece, const Queries &queries, const float *scales) {
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            references[i] = -FLT_MAX;
            weight_sums[i] = 0;
#pragma unroll
            for (int j = 0; j < 2 * SLABS; j++) sums[j / 2][index(j % 2, i)] = 0;
        }
#pragma unroll 1
        for (uint32_t first = number * TILE; first < piece.count; first += TURN, parity ^= 1) {
            Codes codes[2];
            take_rows(codes);
            finish_values();
            multiply_keys(queries, codes);
            to_levels(piece, first, scales);
            float tile_sums[MY_ROWS];
            if (first < TURN || write_weights(tile_sums)) {
                move_references();
                write_weights(tile_sums);
            }
#pragma unroll
            for (int i = 0; i < MY_ROWS; i++) weight_sums[i] += tile_sums[i] * SUM_UNIT;
            start_values();
        }
        finish_values();
        write_share();
    }

  private:
    static constexpr int MY_ROWS = ROWS / 4, WORD_STEPS = 2, QUARTER_STEPS = 4 * WORD_STEPS;

    // A lane's part of a token's Row.
    struct Codes {
        uint4 values[QUARTERS];
        uint32_t tail[TAIL_BLOCKS];
        uint2 factors;

        DEVICE uint32_t word(int quarter, int i) const {
            const uint4 &block = values[quarter];
            return i == 0 ? block.x : i == 1 ? block.y : i == 2 ? block.z : block.w;
        }
        DEVICE uint32_t factor(int quarter) const {
            const uint32_t two = quarter < 2 ? factors.x : factors.y;
            const __half2 pair = *reinterpret_cast<const __half2 *>(&two);
            const __half2 twice = quarter % 2 ? __high2half2(pair) : __low2half2(pair);
            return *reinterpret_cast<const uint32_t *>(&twice);
        }
    };

    const Params &p;
    GroupShared &s;
    Landing &landing;
    const Place at;
    const int number;
    int parity = 0;
    float scores[2 * MY_ROWS], references[MY_ROWS], weight_sums[MY_ROWS];
    float sums[SLABS][2 * MY_ROWS];

    DEVICE const Token &token(int h) const { return landing.tokens[parity][at.row(h)]; }
    DEVICE static int row(const Place &at, int i) { return i / 2 * 8 + 2 * at.t + i % 2; }
    DEVICE static int index(int h, int i) { return i / 2 * 4 + 2 * h + i % 2; }
    DEVICE int barrier() const { return 1 + number; }
    DEVICE void sync() const { named_barrier_sync(barrier(), GROUP_THREADS); }

    // ---- Keys ----

    DEVICE void read_quarters(Codes (&codes)[2], int first) const {
#pragma unroll
        for (int i = 0; i < QUARTERS; i++) {
            const int h = i % 2, quarter = first + i / 2;
            codes[h].values[quarter] =
                load_shared_16(shared_address(&landing.rows[at.row(h)].values[quarter][at.t]));
        }
    }

    // There are no registers for whole rows until the first quarter has been used.
    DEVICE void take_rows(Codes (&codes)[2]) const {
        landing.full.wait(parity);
#pragma unroll
        for (int h = 0; h < 2; h++)
            codes[h].factors = load_shared_8(shared_address(landing.rows[at.row(h)].factors[at.t]));
        read_quarters(codes, 0);
    }
    DEVICE void take_rest(Codes (&codes)[2]) const {
        read_quarters(codes, QUARTERS / 2);
#pragma unroll
        for (int i = 0; i < 2 * TAIL_BLOCKS; i++)
            codes[i % 2].tail[i / 2] =
                load_shared_4(shared_address(&landing.rows[at.row(i % 2)].tail[i / 2]) + 4 * at.t);
        arrive_as_warp(landing.empty);
    }

    // A word of each token makes the A operands of two steps.
    DEVICE static void widen(uint32_t word, uint32_t factor, int h, uint32_t (*steps)[4]) {
        const uint4 pairs = e2m1x8_to_f16(word);
        steps[0][h] = multiply_f16_pairs(pairs.x, factor);
        steps[0][h + 2] = multiply_f16_pairs(pairs.y, factor);
        steps[1][h] = multiply_f16_pairs(pairs.z, factor);
        steps[1][h + 2] = multiply_f16_pairs(pairs.w, factor);
    }

    // While one word's wgmma run, the next word is widened, and stored as values.
    DEVICE void multiply_keys(const Queries &queries, Codes (&codes)[2]) {
        const uint64_t first = describe(queries);
        float dots[2 * MY_ROWS], tail_dots[TAIL_BLOCKS][2 * MY_ROWS];
#pragma unroll
        for (int step = 0; step < QUARTERS * QUARTER_STEPS; step += WORD_STEPS) {
            const int quarter = step / QUARTER_STEPS, slab = step % QUARTER_STEPS;
            if (step == QUARTER_STEPS) take_rest(codes);
            uint32_t keys[WORD_STEPS][4];
#pragma unroll
            for (int h = 0; h < 2; h++)
                widen(codes[h].word(quarter, slab / WORD_STEPS), codes[h].factor(quarter), h, keys);
#pragma unroll
            for (int i = 0; i < WORD_STEPS; i++)
                store_matrices(s.values[slab + i].fragment(at, quarter),
                               {keys[i][0], keys[i][1], keys[i][2], keys[i][3]});
            pin(keys);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < WORD_STEPS; i++)
                wgmma<__half, Lines::ALONG_K>(dots, keys[i], advance<ROWS>(first, step + i),
                                              step + i > 0);
            wgmma_commit();
            wgmma_wait<1>();
        }
        multiply_tail(advance<ROWS>(first, QUARTERS * QUARTER_STEPS), codes, tail_dots);
        wgmma_wait<0>();
        pin(dots);
        pin(tail_dots);
#pragma unroll
        for (int i = 0; i < 2 * MY_ROWS; i++) {
            const Token of = token(i / 2 % 2);
            const float tail =
                tail_dots[0][i] * of.tail_scales[0] + tail_dots[1][i] * of.tail_scales[1];
            scores[i] = dots[i] * of.power + tail * (1 << -E2M1_AS_F16_EXPONENT);
        }
    }

    // Each block has a product of its own, which is scaled in fp32.
    DEVICE static void multiply_tail(uint64_t queries, const Codes (&codes)[2],
                                     float (&dots)[TAIL_BLOCKS][2 * MY_ROWS]) {
        constexpr uint32_t ONES = 0x3c003c00;
        uint32_t keys[TAIL_BLOCKS * WORD_STEPS][4];
#pragma unroll
        for (int i = 0; i < 2 * TAIL_BLOCKS; i++)
            widen(codes[i % 2].tail[i / 2], ONES, i % 2, keys + i / 2 * WORD_STEPS);
        pin(keys);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < TAIL_BLOCKS * WORD_STEPS; i++)
            wgmma<__half, Lines::ALONG_K>(dots[i / WORD_STEPS], keys[i], advance<ROWS>(queries, i),
                                          i % WORD_STEPS > 0);
        wgmma_commit();
    }

    // ---- Softmax ----

    template <class Visit> DEVICE void for_each_score(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * MY_ROWS; i++) visit(scores[index(i % 2, i / 2)], i % 2, i / 2);
    }

    DEVICE void to_levels(const Piece &piece, int first, const float *scales) {
        for_each_score([&](float &x, int, int i) { x *= scales[row(at, i)]; });
        if (p.shape.capped) for_each_score([&](float &x, int, int) { x = cap_score(p, x); });
        for_each_score([&](float &x, int h, int) {
            x = token(h).start == -INFINITY ? -INFINITY : x + token(h).start;
        });
        if (piece.count - first >= TILE + ROWS) return;
        const Place at;
        for_each_score([&](float &x, int h, int i) {
            if (at.row(h) >= piece.visible(p, row(at, i)) - first) x = -INFINITY;
        });
    }

    // True if any of the group's weights has outgrown f16.
    DEVICE bool write_weights(float (&tile_sums)[MY_ROWS]) {
        float weights[2][MY_ROWS], largest = 0;
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            tile_sums[i] = 0;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float weight =
                    weight_of(scores[index(h, i)], references[i], exponent_of(token(h).power));
                tile_sums[i] += weight;
                weights[h][i] = weight * token(h).power;
                largest = fmaxf(largest, weights[h][i]);
            }
        }
        const auto pair = [&](int h, int i) {
            return pack_pair<__half>(weights[h][i], weights[h][i + 1]);
        };
        store_matrices(&s.weights[2 * at.warp + at.lane / 8 % 2][at.lane / 16].line[at.lane % 8],
                       {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)});
        fence_async_proxy();
        return any_in_group(barrier(), largest > (1 << EXPONENT_LIMIT));
    }

    template <class Combine> DEVICE static float over_tokens(float x, Combine combine) {
#pragma unroll
        for (int distance = 4; distance < WARP_SIZE; distance *= 2)
            x = combine(x, lane_xor(x, distance));
        return x;
    }

    DEVICE void move_references() {
        const Place at;
        float own[MY_ROWS];
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            own[i] = over_tokens(fmaxf(scores[index(0, i)], scores[index(1, i)]),
                                 [](float a, float b) { return fmaxf(a, b); });
        }
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++)
            if (at.g == 0) s.tops[row(at, i)][at.warp] = own[i];
        sync();
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            const float *tops = s.tops[row(at, i)];
            const float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
            const float moved = fmaxf(references[i], top - FRESH_EXPONENT);
            const float shrink = fast_exp2(references[i] - moved);
            weight_sums[i] = moved_sum(weight_sums[i], references[i], moved);
            references[i] = moved;
#pragma unroll
            for (int j = 0; j < 2 * SLABS; j++) sums[j / 2][index(j % 2, i)] *= shrink;
        }
    }

    // ---- Values ----

    DEVICE void start_values() {
        const uint64_t values = s.values->describe(), weights = describe(s.weights);
        pin(sums);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE / 16; step++) {
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                wgmma<__half, Lines::ACROSS_K, Lines::ACROSS_K>(
                    sums[slab], values + Slab::offset(slab, 16 * step, 0),
                    advance<ROWS>(weights, step));
        }
        wgmma_commit();
    }

    // Once this returns, no warp reads the values any more.
    DEVICE void finish_values() {
        wgmma_wait<0>();
        pin(sums);
        sync();
    }

    // Lane group g has summed what lanes t = g / 2 widened: one half of each of their pairs.
    DEVICE void write_share() {
        const Place at;
        const int first_column = 128 * at.warp + 32 * (at.g / 2) + 4 * (at.g % 2);
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const float *low = sums[WORD_STEPS * word], *high = sums[WORD_STEPS * word + 1];
                *reinterpret_cast<float4 *>(&s.share.sums[row(at, i)][first_column + 8 * word]) = {
                    low[index(0, i)], low[index(1, i)], high[index(0, i)], high[index(1, i)]};
            }
            weight_sums[i] = over_tokens(weight_sums[i], [](float a, float b) { return a + b; });
        }
        if (at.g != 0) return;
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            s.share.weight_sums[row(at, i)][at.warp] = weight_sums[i];
            if (at.warp == 0) s.share.references[row(at, i)] = references[i];
        }
    }
};

} // namespace mla::mxfp4

#endif
