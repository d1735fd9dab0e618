// The sizes of a GQA kernel, and its shared memory.
#ifndef DECODED_KERNELS_CUDA_GQA_SHARED_CUH
#define DECODED_KERNELS_CUDA_GQA_SHARED_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/gpu/attention/gqa_rows.cuh"

namespace gqa {

// A block has ROW_WARPS times 16 query rows, and SHARERS warps work on each 16. A tile of cache
// rows is two slots of the ring: its keys, then its values.
template <int COLUMNS, bool FP8_, int ROW_WARPS_, int SHARERS_, int TILE_, int SLOTS_>
struct Tiling : Rows<COLUMNS, ROW_WARPS_ * WARP_ROWS, ROW_WARPS_ * SHARERS_ * WARP_SIZE> {
    static constexpr bool FP8 = FP8_;
    static constexpr int ROW_WARPS = ROW_WARPS_, SHARERS = SHARERS_, WARPS = ROW_WARPS * SHARERS;
    static constexpr int TILE = TILE_, SLOTS = SLOTS_, ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS;
    using Half = std::conditional_t<FP8, __half, __nv_bfloat16>; // of the products' operands
};

// Rows lie an odd multiple of 16 bytes apart, so that ldmatrix meets no bank twice.
template <class T> struct alignas(128) Shared {
    using Slot = uint4[T::TILE][T::ROW_BYTES / 16 + 1];

    union {
        Slot slots[T::SLOTS];
        typename T::Sums sums; // at a piece's end
    };
    uint4 queries[T::ROWS][T::CHUNKS + 1];
    // Where warps share rows: each eight tokens' scores, as the lanes hold them.
    float4 scores[T::SHARERS > 1 ? T::ROW_WARPS *T::TILE / 8 : 1][WARP_SIZE];
    float to_log2[T::ROWS]; // from a dot product to a score in base 2
    float2 totals[T::ROWS];
    Schedule<4 * WARP_SIZE> schedule;
    HeadStart head_start;
};

} // namespace gqa

#endif
