// A part of a state on the matrix cores, and a chunk's step for it; mixers.cuh has the arithmetic.
// Two warps share 16 rows, and add up their products through shared memory.
#ifndef DECODED_KERNELS_GPU_GDN_STATE_TILES_CUH
#define DECODED_KERNELS_GPU_GDN_STATE_TILES_CUH

#include "kernels/gpu/gdn/head.cuh"
#include "kernels/gpu/gdn/mixers.cuh"

namespace gdn {

// 16 rows of a state times 16 vectors, as each of the two warps' lanes hold their half of it.
struct Product {
    struct alignas(16) {
        float2 pairs[2];
    } quads[2][TILE_QUADS][WARP_SIZE];

    DEVICE float2 &part(int half, int p) { return quads[half][p / 2][tile_lane()].pairs[p % 2]; }
    DEVICE float2 pair(int p) { return {part(0, p).x + part(1, p).x, part(0, p).y + part(1, p).y}; }
};

// w, from S k and the same rows of v.
DEVICE Factors<3> surprise(const Mixers &mixers, Product &s_k, const Factor &values) {
    Tile w;
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        const int t = pair_column(p) / 2;
        const float2 v = unpack_pair<bf16>(values.pair[p]), known = s_k.pair(p);
        const float2 of_v = mixers.of_v[t], of_sk = mixers.of_sk[t];
        w.pair[p] = {of_v.x * v.x - of_sk.x * known.x, of_v.y * v.y - of_sk.y * known.y};
    }
    return Factors<3>(w);
}

// sums += w * matrix^T, from those products of their parts that f32 can tell.
DEVICE void mix(Tile &sums, const Factors<3> &w, const uint16_t (&matrix)[3][SIDE][SIDE]) {
#pragma unroll
    for (int i = 2; i >= 0; i--) w.multiply(sums, load_factor(matrix[i], 0), 3 - i);
}

// 16 rows, and one half of the columns.
template <bool F32> struct StateTiles {
    static constexpr int HALF = GDN_HEAD / 2, TILES = HALF / SIDE;
    const int first_row, half;
    Quad quads[TILES][TILE_QUADS]; // a lane's pairs

    DEVICE void load(const Head &head, int slot) {
        each(head, slot, [](Quad &quad, char *row, int column) { quad.load<F32>(row, column); });
#pragma unroll
        for (int i = 0; i < TILES * TILE_QUADS; i++) {
            Quad &quad = quads[i % TILES][i / TILES];
            quad.widen<F32>(head.call.state.dtype);
            exchange(quad.value);
        }
    }
    DEVICE void store(const Head &head, int slot) {
        each(head, slot, [&](Quad quad, char *row, int column) {
            exchange(quad.value);
            quad.store<F32>(head.call.state.dtype, row, column);
        });
    }

    template <int COUNT> DEVICE void multiply(const Vectors *vectors, Product (&products)[COUNT]) {
        Tile sums[COUNT] = {};
#pragma unroll
        for (int j = 0; j < TILES; j++) {
            Tile tile;
#pragma unroll
            for (int p = 0; p < PAIRS; p++) tile.pair[p] = {at(j, p, 0), at(j, p, 1)};
            const Factors<3> state(tile);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                state.multiply(sums[i], load_factor(vectors[i], column(j)));
        }
#pragma unroll
        for (int i = 0; i < COUNT * PAIRS; i++)
            products[i / PAIRS].part(half, i % PAIRS) = sums[i / PAIRS].pair[i % PAIRS];
    }

    // The matrix cores cut their sums off and do not round them, so the state stays out of those.
    DEVICE void update(const Mixers &mixers, const Factors<3> &w, const Vectors &k) {
        Tile sums = {};
        mix(sums, w, mixers.to_state);
        const Factors<3> u(sums);
        const float decay = mixers.decay;
#pragma unroll
        for (int j = 0; j < TILES; j++) {
            Tile added = {};
            u.multiply(added, load_transposed(k, column(j)));
#pragma unroll
            for (int p = 0; p < PAIRS; p++) {
                at(j, p, 0) = fmaf(decay, at(j, p, 0), added.pair[p].x);
                at(j, p, 1) = fmaf(decay, at(j, p, 1), added.pair[p].y);
            }
        }
    }

    DEVICE int column(int j) const { return half * HALF + j * SIDE; }
    DEVICE float &at(int j, int p, int i) {
        return quads[j][p % TILE_QUADS].value[p / TILE_QUADS * 2 + i];
    }
    template <class Visit> DEVICE void each(const Head &head, int slot, Visit visit) {
#pragma unroll
        for (int i = 0; i < TILE_QUADS; i++) {
            char *own = head.line(head.call.state, slot, first_row + pair_row(i)) +
                        (column(0) + quad_column()) * (F32 ? 4 : 2);
            pin(own);
#pragma unroll
            for (int j = 0; j < TILES; j++) visit(quads[j][i], own, j * SIDE);
        }
    }
};

} // namespace gdn

#endif
