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

// The B of a wgmma whose lines run along k in a slab, as a chip without wgmma reads it.
struct SlabPlace {
    uint32_t row, unit; // the lane's row for ldmatrix, and its unit before the swizzle

    DEVICE SlabPlace operator+(int units) const {
        return {row + units / 8 * 128, unit + units % 8};
    }
};

// A wgmma by mma.sync, which has ended when it returns. Each warp reads all of B.
template <class Half, Lines B_LINES, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], SlabPlace b, bool add = true) {
    static_assert(B_LINES == Lines::ALONG_K);
#pragma unroll
    for (int i = 0; i < COUNT; i++) d[i] = add ? d[i] : 0;
    const uint32_t first = b.row + 16 * (b.unit ^ threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < COUNT; i += 8) {
        uint32_t two[4];
        load_matrices(two, first + 2 * i * 128);
        mma_16x8x16<Half>(reinterpret_cast<float(&)[4]>(d[i]), a, two[0], two[1]);
        mma_16x8x16<Half>(reinterpret_cast<float(&)[4]>(d[i + 4]), a, two[2], two[3]);
    }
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
    // The same for a B along k, on any chip. Adding to it must not carry from a row to the next.
    using AnyB = std::conditional_t<HAS_WGMMA, uint64_t, SlabPlace>;
    template <class B = AnyB> DEVICE B describe_b() const {
        const uint32_t lane = threadIdx.x % WARP_SIZE;
        if constexpr (std::is_same_v<B, uint64_t>)
            return describe();
        else
            return {shared_address(units[lane / 16 * 8 + lane % 8]), lane / 8 % 2};
    }
    // What takes a descriptor further.
    DEVICE static int offset(int slabs, int rows, int steps) {
        return (slabs * ROWS + rows) * UNITS + 2 * steps;
    }
};

#endif
