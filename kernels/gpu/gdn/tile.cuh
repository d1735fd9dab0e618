// 16 x 16 matrices in a warp's registers, and their product on either vendor's matrix cores.
//
// A lane holds PAIRS pairs of neighbouring columns. Sums and both factors of A B^T have one layout,
// so a result becomes a factor with no exchange. In memory a lane reads and writes quads of four
// columns, which are its pairs again after `exchange`.
#ifndef DECODED_KERNELS_GPU_GDN_TILE_CUH
#define DECODED_KERNELS_GPU_GDN_TILE_CUH

#include "kernels/gpu/gdn/math.cuh"

namespace gdn {

constexpr int SIDE = 16, PAIRS = SIDE * SIDE / 2 / WARP_SIZE, TILE_QUADS = PAIRS / 2;

struct Tile {
    float2 pair[PAIRS];
};
struct Factor {
    uint32_t pair[PAIRS]; // bf16
};

DEVICE int tile_lane() { return threadIdx.x % WARP_SIZE; }

#ifdef DECODED_HIP_LANGUAGE

DEVICE int pair_row(int) { return tile_lane() % SIDE; }
DEVICE int pair_column(int p) { return tile_lane() / SIDE * 4 + 2 * p; }
DEVICE int quad_column() { return pair_column(0); }
DEVICE void exchange(float (&)[4]) {}

template <int STRIDE> DEVICE Factor load_factor(const uint16_t (*rows)[STRIDE], int column) {
    const uint16_t *own = &rows[pair_row(0)][column + pair_column(0)];
    return {{own[0] | uint32_t{own[1]} << 16, own[2] | uint32_t{own[3]} << 16}};
}

template <int STRIDE> DEVICE Factor load_transposed(const uint16_t (*rows)[STRIDE], int column) {
    const auto own = [&](int i) -> uint32_t {
        return rows[pair_column(0) + i][column + pair_row(0)];
    };
    return {{own(0) | own(1) << 16, own(2) | own(3) << 16}};
}

DEVICE void add_product(Tile &sums, const Factor &a, const Factor &b) {
    sums = bit_cast<Tile>(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        bit_cast<i16x4>(b), bit_cast<i16x4>(a), bit_cast<f32x4>(sums), 0, 0, 0));
}

constexpr int CHUNKS_AHEAD = 2;
DEVICE char *dynamic_shared() { return dynamic_lds(); }

// Ends by wait_for_async_groups. Unless `wanted`, it writes zeros and reads nothing.
DEVICE void copy_16(void *shared, const void *global, bool wanted) {
    *static_cast<uint4 *>(shared) = wanted ? load_once<uint4>(global) : uint4{};
}
DEVICE void commit_async_copies() {}
template <int PENDING> DEVICE void wait_for_async_groups() {}

#else

DEVICE int pair_row(int p) { return tile_lane() / 4 + p % 2 * 8; }
DEVICE int pair_column(int p) { return tile_lane() % 4 * 2 + p / 2 * 8; }
DEVICE int quad_column() { return tile_lane() % 4 * 2 + tile_lane() % 2 * 6; }

// An even lane trades its second pair for its neighbour's first.
DEVICE void exchange(float (&quad)[4]) {
    const bool odd = tile_lane() % 2;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float got = lane_xor(odd ? quad[i] : quad[2 + i], 1);
        quad[i] = odd ? got : quad[i];
        quad[2 + i] = odd ? quad[2 + i] : got;
    }
}

template <int STRIDE> DEVICE Factor load_factor(const uint16_t (*rows)[STRIDE], int column) {
    Factor factor;
    load_matrices(factor.pair,
                  shared_address(&rows[tile_lane() % SIDE][column + tile_lane() / SIDE * 8]));
    return factor;
}

template <int STRIDE> DEVICE Factor load_transposed(const uint16_t (*rows)[STRIDE], int column) {
    const int row = tile_lane() % 8 + tile_lane() / SIDE * 8;
    Factor factor;
    load_transposed_matrices(factor.pair, shared_address(&rows[row][column + (tile_lane() & 8)]));
    return factor;
}

DEVICE void add_product(Tile &sums, const Factor &a, const Factor &b) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float2 &upper = sums.pair[2 * half], &lower = sums.pair[2 * half + 1];
        float four[4] = {upper.x, upper.y, lower.x, lower.y};
        mma_16x8x16<bf16>(four, a.pair, b.pair[half], b.pair[half + 2]);
        upper = {four[0], four[1]};
        lower = {four[2], four[3]};
    }
}

constexpr int CHUNKS_AHEAD = 3;
DEVICE char *dynamic_shared() {
    extern __shared__ __align__(16) char memory[];
    return memory;
}

DEVICE void copy_16(void *shared, const void *global, bool wanted) {
    async_copy_or_zeros(shared_address(shared), reinterpret_cast<uintptr_t>(global), wanted);
}

#endif

// The nearest bf16 values. What they miss stays in `rest`, for a second or a third factor.
DEVICE uint32_t peel(float2 &rest) {
    const uint32_t codes = pack_pair<bf16>(rest.x, rest.y);
    const float2 taken = unpack_pair<bf16>(codes);
    rest = {rest.x - taken.x, rest.y - taken.y};
    return codes;
}

// A tile as a sum of bf16 factors, the largest first. Each adds 8 or 9 bits.
template <int COUNT> struct Factors {
    Factor part[COUNT];

    DEVICE explicit Factors(Tile tile) {
#pragma unroll
        for (Factor &factor : part)
#pragma unroll
            for (int p = 0; p < PAIRS; p++) factor.pair[p] = peel(tile.pair[p]);
    }

    // sums += this * b^T
    DEVICE void multiply(Tile &sums, const Factor &b, int parts = COUNT) const {
#pragma unroll
        for (int i = COUNT - 1; i >= 0; i--)
            if (i < parts) add_product(sums, part[i], b);
    }
};

} // namespace gdn

#endif
