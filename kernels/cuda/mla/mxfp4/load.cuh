// The mxfp4 kernel's loader. Two of its warps serve each group, and each lane one token of that
// group's tile: the lane finds the row and prepares its scales, and four lanes copy the row.
#ifndef DECODED_KERNELS_CUDA_MLA_MXFP4_LOAD_CUH
#define DECODED_KERNELS_CUDA_MLA_MXFP4_LOAD_CUH

#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/mla/row_scales.cuh"
#include "kernels/cuda/parts/row_copies.cuh"
#include "kernels/cuda/parts/warpgroup.cuh"
#include "kernels/gpu/attention/schedule.cuh"

namespace mla::mxfp4 {

constexpr int TILE_SHIFT = 6, TILE = 1 << TILE_SHIFT; // tokens
constexpr int GROUPS = 2, TURN = GROUPS * TILE;       // the groups take every other tile
// A block is 32 codes with one scale. The values are four quarters of four blocks, and the keys
// have a tail of two more.
constexpr int QUARTERS = 4, TAIL_BLOCKS = 2;

// Scales span more than f16 does. So those of the values are taken as a power of two, which joins
// the score and the weight in fp32, times an f16 factor for each block. The largest factor is 2^15,
// and blocks down to 2^-24 of that one stay exact.
struct Row {
    uint4 values[QUARTERS][4], tail[TAIL_BLOCKS];
    __half factors[4][QUARTERS];
};
struct alignas(16) Token {
    float power, tail_scales[TAIL_BLOCKS];
    float start; // of its levels: -inf if it has no row, NaN if a value's scale is
};

// A group takes the rows to its registers and frees them early. It reads the tokens later, so
// those alternate between two places.
struct Landing {
    Row rows[TILE];
    Token tokens[2][TILE];
    Mbarrier full, empty;

    DEVICE void init_barriers() {
        full.init(GROUP_WARPS / GROUPS);
        empty.init(GROUP_WARPS);
    }
};

DEVICE Token split(const RowScales &scales, Row &row, bool exists) {
    constexpr int TOP_FIELD = 15 + 15, OFFSET = 127 + 15 + E2M1_AS_F16_EXPONENT;
    constexpr uint32_t BOTH = 0x00010001;
    uint32_t codes[2 * QUARTERS], tops = (LEAST_TOKEN_EXPONENT + OFFSET) * BOTH;
#pragma unroll
    for (int i = 0; i < 2 * QUARTERS; i++) { // two codes each, in the order of Row::factors
        codes[i] = __byte_perm(scales.word(i % 2 * 2), scales.word(i % 2 * 2 + 1),
                               0x0400 + i / 2 * 0x0101) &
                   0xff * BOTH;
        tops = __vmaxu2(tops, codes[i]);
    }
    const int top = static_cast<int>(max(tops & 0xffff, tops >> 16));
    const uint32_t to_field = static_cast<uint16_t>(TOP_FIELD - top) * BOTH;
#pragma unroll
    for (uint32_t &two : codes) two = __viaddmax_s16x2(two, to_field, 0) << 10;
    auto *factors = reinterpret_cast<uint4 *>(row.factors);
    factors[0] = {codes[0], codes[1], codes[2], codes[3]};
    factors[1] = {codes[4], codes[5], codes[6], codes[7]};

    const uint32_t tail = scales.tail();
    return {power_of_two(top - OFFSET),
            {e8m0_to_float(tail & 0xff), e8m0_to_float(tail >> 8)},
            !exists       ? -INFINITY
            : top == 0xff ? NAN
                          : static_cast<float>(top - OFFSET)};
}

class Loader : Place {
  public:
    DEVICE Loader(const Params &p, Landing (&landings)[GROUPS])
        : p(p), group(lane_read(thread / TILE, 0)), landing(landings[group]) {}

    DEVICE void load(const Piece &piece) {
        int entry = piece.fetch(p, thread);
#pragma unroll 1
        for (uint32_t first = group * TILE; first < piece.count; first += TURN, parity ^= 1) {
            const CacheRow row = piece.locate(p, first + token, entry);
            const Copies copies(row.exists() ? row.in(p.cache.kv) : nullptr, lane);
            if (row.exists()) prefetch_l2(row.in(p.cache.scale));
            landing.empty.wait(parity ^ 1);
            copy_rows(copies);
            entry = piece.fetch(p, first + TURN + token);
            RowScales scales;
            if (row.exists()) scales.load(row.in(p.cache.scale));
            landing.tokens[parity][token] = split(scales, landing.rows[token], row.exists());
            arrive_as_warp(landing.full);
        }
    }

  private:
    using Copies = RowCopies<4>;

    const Params &p;
    const int group;
    Landing &landing;
    const int token = thread % TILE;
    int parity = 0;

    DEVICE void copy_rows(const Copies &copies) const {
#pragma unroll
        for (int round = 0; round < Copies::ROUNDS; round++) {
            Row &row = landing.rows[token - lane + Copies::row(lane, round)];
#pragma unroll
            for (int i = 0; i < QUARTERS; i++) copies.start(round, 4 * i, &row.values[i][t]);
            if (t < TAIL_BLOCKS) copies.start(round, 4 * QUARTERS, &row.tail[t]);
        }
        landing.full.await_async_copies();
    }
};

} // namespace mla::mxfp4

#endif
