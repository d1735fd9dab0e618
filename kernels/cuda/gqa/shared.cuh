// The sizes of a GQA kernel, and its shared memory.
#ifndef DECODED_KERNELS_CUDA_GQA_SHARED_CUH
#define DECODED_KERNELS_CUDA_GQA_SHARED_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/gpu/attention/gqa_rows.cuh"
#include "kernels/gpu/attention/kernels.h"

#include <algorithm>

namespace gqa {

constexpr int WINDOW = 4 * WARP_SIZE; // of the schedule

// A product with these sums the weights as they were rounded.
template <class Half> constexpr uint32_t ONES = IS_BF16<Half> ? 0x3f803f80 : 0x3c003c00;

// A warp multiplies up to 16 query rows by a tile of cache rows, whose keys and values each fill a
// slot. If the block has no more query rows than that, the warps go APART, each with tiles and two
// slots of its own. Otherwise each has query rows of its own, and they share a ring of tiles.
template <int COLUMNS, bool FP8_, int ROWS, int WARPS_, int TILE_>
struct Tiling : Rows<COLUMNS, ROWS, WARPS_ * WARP_SIZE, ROWS <= WARP_ROWS ? WARPS_ : 1> {
    static constexpr bool FP8 = FP8_, APART = ROWS <= WARP_ROWS;
    static constexpr int WARPS = WARPS_, TILE = TILE_, SLOTS = APART ? 2 * WARPS : 4;
    static constexpr int STRIDE = APART ? WARPS * TILE : TILE; // from a warp's tile to its next
    static constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    static constexpr int BLOCKS = APART ? 2 : 1; // that fit on an SM
    // With eight rows, as many merge blocks fit beside them.
    static constexpr int BLOCK_REGISTERS = 65536 / BLOCKS - (ROWS == 8 ? FEW_MERGE_REGISTERS : 0);
    static constexpr int REGISTERS = std::min(BLOCK_REGISTERS / (WARPS * WARP_SIZE) / 8 * 8, 255);
    using Half = std::conditional_t<FP8, __half, __nv_bfloat16>; // of the products' operands

    DEVICE static int warp() { return Tiling::thread() / WARP_SIZE; }
    DEVICE static int lane() { return Tiling::thread() % WARP_SIZE; }
    DEVICE static int first_token() { return APART ? warp() * TILE : 0; }
};

// Rows lie an odd multiple of 16 bytes apart, so that ldmatrix meets no bank twice.
template <class T> struct alignas(128) Shared {
    using Slot = uint4[T::TILE][T::ROW_BYTES / 16 + 1];

    union {
        Slot slots[T::SLOTS];
        typename T::Sums sums; // at a piece's end
    };
    uint4 queries[T::ROWS][T::CHUNKS + 1];
    float to_log2[T::ROWS]; // from a dot product to a score in base 2
    Piece pieces[T::WARPS]; // that each warp is at, which saves its registers
    Schedule<WINDOW> schedule;
};

} // namespace gqa

#endif
