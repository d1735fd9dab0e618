// What the host tells the GEMV kernel: how a call is cut up, and where each piece lies in global
// and in shared memory. kernel.cuh draws the pieces.
#ifndef DECODED_KERNELS_CUDA_GEMV_PARAMS_CUH
#define DECODED_KERNELS_CUDA_GEMV_PARAMS_CUH

#include "kernels/cuda/ptx.cuh"
#include "proto/ops/args.h"

#include <cuda.h>

namespace gemv {

constexpr int MATH_WARPS = 8;
constexpr int MATH_THREADS = MATH_WARPS * WARP_SIZE;
constexpr int FEED_WARPS = 2; // of each ring
constexpr int FEED_THREADS = FEED_WARPS * WARP_SIZE;
constexpr int BLOCK_THREADS = MATH_THREADS + 2 * FEED_THREADS;

constexpr int TILE_ROWS = 16;   // of one mma
constexpr int OCTET = 8;        // tokens of one mma
constexpr int PIECE_BYTES = 16; // the unit of the swizzle
constexpr int LINE_BYTES = 128; // the span of the swizzle, and one row of a chunk of weights
constexpr int BOX_ALIGN = 1024; // the period of the swizzle
constexpr int MAX_SLOTS = 8;    // of a ring
constexpr int MAX_PANEL_ROWS = MATH_THREADS;
constexpr int MAX_BLOCK_MATRICES = 128; // values of l in one block of a call with expert_ids

// One tensor's share of a ring's slot, laid out [chunk][row][chunk_bytes]. The pieces of each line
// are permuted as a tensor copy's swizzle does it, so that neighbouring rows use different banks.
struct Box {
    int rows;
    int chunks, chunk_bytes; // powers of two
    int at;                  // from the start of the slot

    __host__ __device__ int row_bytes() const { return chunks * chunk_bytes; }
    __host__ __device__ int bytes() const { return rows * row_bytes(); }

    DEVICE uint32_t offset(int chunk, int row, int byte) const {
        const uint32_t plain = (chunk * rows + row) * chunk_bytes + byte;
        const uint32_t pieces = min(chunk_bytes, LINE_BYTES) / PIECE_BYTES;
        return at + (plain ^ (plain / LINE_BYTES & (pieces - 1)) * PIECE_BYTES);
    }
};

enum class Route : int {
    ABSENT,
    TENSOR_MAP, // one instruction a box
    PIECES,     // threads copy 16 bytes at a time,
    WORDS,      // or 4,
    BYTES,      // or 1
};

// A tensor [matrices, rows, row_bytes], and its way into shared memory.
struct Plane {
    const char *data;
    int64_t matrix_stride;
    int64_t row_stride; // blocked: from one band of 128 rows to the next
    uint32_t row_bytes;
    int rows;
    bool blocked;
    Route route;
    Box box;
};

struct RingShape {
    int at, slots, slot_bytes;
};

// The weights or the activations, with their ring.
struct Feed {
    Plane values, scales;
    RingShape ring;
    int mapped_bytes; // of a slot, by tensor map
    bool gathered;    // threads copy the rest
};

struct FeedMaps {
    CUtensorMap values, scales;
};

enum Side { WEIGHTS, ACTIVATIONS, SIDES };

struct Tiling {
    int parts;         // warps that share a row; a power of two
    int chunks, steps; // of a row
    int strip_rows;
    int strips; // of a matrix
    int block_strips, panel_strips;
    int sums_at, control_at; // in shared memory
};

struct Params {
    FeedMaps maps[SIDES];
    Feed feeds[SIDES];
    Tiling tiling;
    int m, n, l, experts;
    operand alpha, bias, expert_ids, out;
    uint64_t *fault;
};

struct RingBarriers {
    Mbarrier full[MAX_SLOTS], empty[MAX_SLOTS];
};

// The last part of shared memory.
struct Control {
    RingBarriers barriers[SIDES];
    int experts[MAX_BLOCK_MATRICES]; // checked ids, from the block's first l; negative: zeros
};

} // namespace gemv

#endif
