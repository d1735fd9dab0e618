// The kernels as a plan sees them. A call is one attention kernel, then the merge.
#ifndef DECODED_KERNELS_GPU_ATTENTION_KERNELS_H
#define DECODED_KERNELS_GPU_ATTENTION_KERNELS_H

#include "kernels/gpu/attention/params.h"

#include <array>

namespace attention {

using Kernel = void (*)(Params);

constexpr int MAX_PIECES = 8 * WARP_SIZE; // of one pass: eight to each lane of a merging warp

// Launched as a dependent of whatever came before. It must call
// wait_for_previous_grid before it writes a tensor or relies on one. Unless the indices are
// settled, it calls start_next_grid only after that.
struct AttentionKernel {
    Kernel kernel; // null: there is none for this shape
    int threads, shared_bytes;
    int block_rows, unit_shift; // see Split
    int blocks_per_processor = 1, most_teams = MAX_PIECES;
    bool hands_over = false; // its shares, unless its pieces are fixed; see shares.cuh
};
using Kernels = std::array<AttentionKernel, 5>;

// Its blocks wait beside the attention kernel's if that leaves them 16384 registers and 9 KiB of
// shared memory. Otherwise they start as those end, which costs about a microsecond.
constexpr int MERGE_THREADS = 256, MERGE_SHARED_BYTES = 9 * 1024;
// Half as many threads serve eight query rows.
constexpr int FEW_MERGE_THREADS = MERGE_THREADS / 2, FEW_MERGE_REGISTERS = 80 * FEW_MERGE_THREADS;
// A block with many query rows leaves no such room, and more to merge. On CUDA its merge block then
// has all of an SM's registers.
__host__ __device__ constexpr int most_merge_threads(int value_columns) {
    return WARP_SIZE > 32 ? MERGE_THREADS : value_columns == MLA_VALUE ? 1024 : 768;
}
// For a pass of more pieces than this, MLA has a merge kernel whose warps *meet*. Each of its
// threads takes some dynamic shared memory.
constexpr int MANY_PIECES = 32, MEETING_BYTES = 8;
constexpr bool can_meet(int value_columns) { return WARP_SIZE == 32 && value_columns == MLA_VALUE; }
Kernel merge_kernel(int value_columns, bool meets);

} // namespace attention

#endif
