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

// A block's query rows form GROUPS, and its cache rows PARTS. A warp multiplies one group by the
// tiles of one part. With a single group the warps go APART: each has a slot for a tile's keys and
// one for its values. Otherwise they share a ring of slots, which hold a tile of every part.
template <int COLUMNS, bool FP8_, int ROWS, int GROUPS, int WARPS_, int TILE_>
struct Tiling : Rows<COLUMNS, ROWS, WARPS_ * WARP_SIZE, WARPS_ / GROUPS> {
    static constexpr bool FP8 = FP8_, APART = GROUPS == 1, PROMPT = GROUPS == WARPS_;
    static constexpr int GROUP_ROWS = ROWS / GROUPS;
    static constexpr int WARPS = WARPS_, TILE = TILE_, SLOTS = APART ? 2 * WARPS : 4;
    static constexpr int STRIDE = Tiling::PARTS * TILE; // from a warp's tile to its next
    static constexpr int SLOT_ROWS = APART ? TILE : STRIDE;
    static constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    static constexpr int BLOCKS = PROMPT ? 1 : 2; // that fit on an SM
    // See shares.cuh. More query rows leave no registers for it.
    static constexpr bool HANDS_OVER = ROWS <= 16;
    // With eight rows, as many merge blocks fit beside them, where those can start early.
    static constexpr int BLOCK_REGISTERS =
        65536 / BLOCKS - (ROWS == 8 && HAS_BULK_COPIES ? FEW_MERGE_REGISTERS : 0);
    static constexpr int REGISTERS = std::min(BLOCK_REGISTERS / (WARPS * WARP_SIZE) / 8 * 8, 255);
    using Half = std::conditional_t<FP8, __half, __nv_bfloat16>; // of the products' operands

    DEVICE static int warp() { return Tiling::thread() / WARP_SIZE; }
    DEVICE static int lane() { return Tiling::thread() % WARP_SIZE; }
    DEVICE static int part() { return warp() % Tiling::PARTS; }
    DEVICE static int group() { return warp() / Tiling::PARTS; }
    DEVICE static int first_token() { return APART ? warp() * TILE : 0; }
};

// Rows lie an odd multiple of 16 bytes apart, so that ldmatrix meets no bank twice.
template <class T> struct alignas(128) Shared {
    using Slot = uint4[T::SLOT_ROWS][T::ROW_BYTES / 16 + 1];

    union {
        Slot slots[T::SLOTS];
        typename T::Sums sums; // at a piece's end
    };
    uint4 queries[T::ROWS][T::CHUNKS + 1];
    float to_log2[T::ROWS]; // from a dot product to a score in base 2
    int visible[T::ROWS];   // of the piece's tokens
    float value_factor;
    Piece pieces[T::WARPS]; // that each warp is at, which saves its registers
    Schedule<WINDOW> schedule;
};

} // namespace gqa

#endif
