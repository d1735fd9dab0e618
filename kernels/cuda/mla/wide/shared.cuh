// What the wide kernel's warpgroups share: the queries, a ring of cache tiles from the loader, and
// a ring of messages from the scorer to the two accumulators.
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_SHARED_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_SHARED_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/mla/row_end.cuh"
#include "kernels/cuda/mla/wide/formats.cuh"
#include "kernels/cuda/parts/ring.cuh"
#include "kernels/cuda/parts/tiles.cuh"

namespace mla::wide {

constexpr int TILE_SHIFT = 6, TILE = 1 << TILE_SHIFT; // tokens
// A step is the tokens of one loader warp, of one scorer warp, and of one wgmma on the values.
constexpr int STEP = 16, STEPS = TILE / STEP;
constexpr int ACCUMULATOR_WARPS = 2 * GROUP_WARPS, MESSAGES = 2;

// Block scales span more than f16 does. So a token's scales are taken as a power of two, which
// joins its score or its weight in fp32, times an f16 factor for each block.
template <class Format> struct TileScales {
    // Tokens are in the order in which the accumulators' lanes hold them.
    alignas(8) __half value_factor[Format::VALUE_SCALES][TILE + 4];
    // mxfp4 only: the loader leaves these for the scorer.
    __half key_factor[TILE][MLA_MXFP4_SCALES];
    float2 power[TILE]; // of the key, of the value

    DEVICE static int position(int token) { return (token & ~15) + token % 4 * 4 + token / 4 % 4; }
};
struct NoScales {};

enum class Kind : uint8_t { WEIGHTS, RESCALE_THEN_WEIGHTS, END_OF_PIECE, END_OF_WINDOW };

template <int ROWS> union Message {
    Block weights[TILE / 8][ROWS / 8]; // lines run along the query rows
    struct {
        float by_warp[GROUP_WARPS][ROWS]; // the scorer's scratch
        RowEnd rows[ROWS];
        bool whole;
    } end;
};

// A score in base 2 is the dot product times `scale`; its weight is 2^(score - reference).
struct RowState {
    float scale, reference;
};

template <class CacheFormat, int QUERY_ROWS> struct Shared {
    using Format = CacheFormat;
    static constexpr int ROWS = QUERY_ROWS;
    static constexpr bool SCALED = Format::VALUE_SCALES > 0;
    // As much as fits.
    static constexpr int STAGES = ROWS == 64 && Format::ID != KV_MXFP4 ? 3 : 4;

    // Tokens lie in four lots by their number modulo 4, each shifted by 32 bytes against the last.
    // The two or four rows that one access to shared memory serves thus fall in different banks.
    static constexpr int LOT_BYTES = TILE / 4 * Format::ROW_BYTES + 32;
    DEVICE static int row_offset(int token) {
        return (token % 2 * 2 + token / 2 % 2) * LOT_BYTES + token / 4 * Format::ROW_BYTES;
    }

    Block queries[MLA_KEY / 8][ROWS / 8]; // lines run along the columns
    char tiles[STAGES][4 * LOT_BYTES];
    Message<ROWS> messages[MESSAGES];
    alignas(16) RowState rows[ROWS];
    float rescale[MESSAGES][ROWS];
    int8_t hidden[ROWS]; // how many of the piece's last tokens a row does not see
    Piece piece;         // the scorer's
    Schedule<GROUP_THREADS> schedule;
    HeadStart head_start;
    std::conditional_t<SCALED, TileScales<Format>, NoScales> scales[STAGES];
    uint16_t present[STAGES][STEPS]; // a bit for each token that has a row
    Kind kinds[MESSAGES];
    Mbarrier tile_full[STAGES], step_free[STAGES][STEPS];
    RingBarriers<MESSAGES> mail;

    DEVICE void init_barriers() {
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            tile_full[stage].init(GROUP_WARPS);
#pragma unroll
            for (Mbarrier &barrier : step_free[stage]) barrier.init(ACCUMULATOR_WARPS);
        }
        mail.init(GROUP_WARPS, ACCUMULATOR_WARPS);
        fence_mbarrier_init();
    }
};

} // namespace mla::wide

#endif
