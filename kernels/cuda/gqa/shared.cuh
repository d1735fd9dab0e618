// The sizes of a GQA kernel, and its shared memory.
#ifndef DECODED_KERNELS_CUDA_GQA_SHARED_CUH
#define DECODED_KERNELS_CUDA_GQA_SHARED_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/gpu/attention/gqa_rows.cuh"

namespace gqa {

constexpr int WINDOW = 4 * WARP_SIZE; // of the schedule

// A warp multiplies 16 query rows by a tile of cache rows, whose keys and values each fill a slot.
// Either the warps go APART, each with tiles and two slots of its own and all with the same query
// rows, or each has query rows of its own and they share a ring of tiles.
template <int COLUMNS, bool FP8_, bool APART_, int WARPS_, int TILE_>
struct Tiling : Rows<COLUMNS, APART_ ? WARP_ROWS : WARPS_ * WARP_ROWS, WARPS_ * WARP_SIZE,
                     APART_ ? WARPS_ : 1> {
    static constexpr bool FP8 = FP8_, APART = APART_;
    static constexpr int WARPS = WARPS_, TILE = TILE_, SLOTS = APART ? 2 * WARPS : 4;
    static constexpr int STRIDE = APART ? WARPS * TILE : TILE; // from a warp's tile to its next
    static constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    static constexpr int BLOCKS = !APART ? 1 : COLUMNS == 128 && FP8 ? 3 : 2; // that fit on an SM
    using Half = std::conditional_t<FP8, __half, __nv_bfloat16>; // of the products' operands

    DEVICE static int warp() { return threadIdx.x / WARP_SIZE; }
    DEVICE static int lane() { return threadIdx.x % WARP_SIZE; }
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
    Schedule<WINDOW> schedule;
};

} // namespace gqa

#endif
