// The two layouts in which wgmma's operands lie in shared memory.
#ifndef DECODED_KERNELS_CUDA_PARTS_TILES_CUH
#define DECODED_KERNELS_CUDA_PARTS_TILES_CUH

#include "kernels/cuda/parts/warpgroup.cuh"

// A descriptor. The PTX manual says what the two strides mean in each layout. Adding n to it moves
// the matrix by 16 n bytes.
enum class Swizzle : uint64_t { NONE, BYTES_128 };
template <Swizzle SWIZZLE, int LEADING_BYTES, int STRIDE_BYTES>
DEVICE uint64_t describe_matrix(const void *start) {
    constexpr uint64_t HIGH = static_cast<uint64_t>(SWIZZLE) << 30 | STRIDE_BYTES / 16;
    const uint32_t low = (shared_address(start) & 0x3ffff) / 16 | LEADING_BYTES / 16 << 16;
    return __reduce_max_sync(ALL_LANES, low) | HIGH << 32; // which lands in a uniform register
}

// ---- Blocks ----

// 8 x 8 values in 128 contiguous bytes, which need no swizzle to miss bank conflicts.
struct alignas(128) Block {
    uint4 line[8];
};

// Names the B whose first eight values of k are `blocks[0]`, and whose next eight follow them.
template <int BLOCKS> DEVICE uint64_t describe(const Block (*blocks)[BLOCKS]) {
    return describe_matrix<Swizzle::NONE, sizeof *blocks, sizeof(Block)>(blocks);
}

// The descriptor of the B that lies `steps` times 16 further along k.
template <int N> DEVICE uint64_t advance(uint64_t descriptor, int steps) {
    return descriptor + steps * 2 * N;
}

// ---- Slabs ----

// 64 rows of 64 columns, swizzled. A unit is eight values of a row, and a step is two units.
struct alignas(1024) Slab {
    static constexpr int ROWS = 64, COLUMNS = 64, UNITS = COLUMNS / 8, STEPS = UNITS / 2;
    uint4 units[ROWS][UNITS];

    DEVICE uint4 *unit(int row, int number) { return &units[row][number ^ row % UNITS]; }
    // For load_matrices and store_matrices on a warp's 16 rows of a step.
    DEVICE uint4 *fragment(const Place &at, int step) {
        return unit(WARP_ROWS * at.warp + at.lane % WARP_ROWS, 2 * step + at.lane / WARP_ROWS);
    }
    DEVICE uint64_t describe() const {
        return describe_matrix<Swizzle::BYTES_128, sizeof(Slab), 8 * sizeof *units>(this);
    }
    // What takes a descriptor further.
    DEVICE static int offset(int slabs, int rows, int steps) {
        return (slabs * ROWS + rows) * UNITS + 2 * steps;
    }
};

#endif
