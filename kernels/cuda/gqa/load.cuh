// Bringing a piece's queries and cache rows to shared memory. Every thread takes part.
#ifndef DECODED_KERNELS_CUDA_GQA_LOAD_CUH
#define DECODED_KERNELS_CUDA_GQA_LOAD_CUH

#include "kernels/cuda/gqa/shared.cuh"
#include "kernels/cuda/parts/row_copies.cuh"
#include "kernels/gpu/formats.cuh"

namespace gqa {

// A warp copies its share of the rows of every tile. Its lanes find those for a *round* of several
// tiles at once, from indices that they read a round earlier.
template <class T> class Loader {
  public:
    DEVICE Loader(const Params &p, Shared<T> &s, const Piece &piece)
        : p(p), s(s), piece(piece), steps(2 * divide_up<uint32_t>(piece.count, T::TILE)),
          at(lane() / OWN_ROWS * T::TILE + first_row() + lane() % OWN_ROWS),
          entry(piece.fetch(p, at)) {}

    // One group of copies, into the next slot. Past the piece's end the group is empty.
    DEVICE void start_slot() {
        if (step < steps) copy_rows();
        commit_async_copies();
        step++;
        ring.advance();
    }

  private:
    static constexpr int OWN_ROWS = T::TILE / T::WARPS, ROUND_TILES = WARP_SIZE / OWN_ROWS;
    static constexpr int UNITS = T::ROW_BYTES / 16, ROW_LANES = UNITS < 8 ? UNITS : 8;
    using Copies = RowCopies<ROW_LANES, OWN_ROWS * ROW_LANES / WARP_SIZE>;

    const Params &p;
    Shared<T> &s;
    const Piece &piece;
    const uint32_t steps;
    uint32_t at, step = 0;
    int entry;
    const char *keys = nullptr;
    Ring<T::SLOTS> ring;

    DEVICE static int lane() { return threadIdx.x % WARP_SIZE; }
    DEVICE static int first_row() { return threadIdx.x / WARP_SIZE * OWN_ROWS; }

    DEVICE void copy_rows() {
        if (step % (2 * ROUND_TILES) == 0) {
            const CacheRow row = piece.locate(p, at, entry);
            keys = row.exists() ? row.in(p.cache.kv) + kv_head_offset(p) : nullptr;
            at += ROUND_TILES * T::TILE;
            entry = piece.fetch(p, at);
        }
        const char *source = keys && step % 2 ? keys + (p.values - p.cache.kv.data) : keys;
        const Copies copies(source, lane(), step / 2 % ROUND_TILES * OWN_ROWS);
#pragma unroll
        for (int round = 0; round < Copies::ROUNDS; round++) {
            const uint4 *row = s.slots[ring.slot][first_row() + Copies::row(lane(), round)];
#pragma unroll
            for (int unit = 0; unit < UNITS; unit += ROW_LANES)
                copies.start(round, unit, row + unit + lane() % ROW_LANES);
        }
    }
};

// In two steps, so that the cache rows can be asked for in between. Spare rows are zeros.
template <class T> class Queries {
  public:
    DEVICE Queries(const Params &p, const Piece &piece) {
#pragma unroll
        for (int i = 0; i < T::OWN_CHUNKS; i++) {
            const char *row = query_at(p, piece.first_row + T::own_row(i));
            chunks[i] =
                T::own_row(i) < piece.rows ? load_once<uint4>(row + 2 * T::own_column()) : uint4{};
        }
    }

    DEVICE void store(Shared<T> &s, float to_log2) const {
        const int chunk = T::own_column() / 8;
#pragma unroll
        for (int i = 0; i < T::OWN_CHUNKS; i++) {
            uint4 *row = s.queries[T::own_row(i)];
            float lacks = 1;
            if constexpr (T::FP8)
                lacks = store_as_f16(chunks[i], row, chunk);
            else
                row[chunk] = chunks[i];
            if (chunk == 0) s.to_log2[T::own_row(i)] = to_log2 * lacks;
        }
    }

  private:
    uint4 chunks[T::OWN_CHUNKS];

    // A power of two puts the row's largest value just below 2^15; the result undoes that. A lane
    // gets four adjacent bytes of a key where mma means columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9,
    // so each 16 columns of the query are put in that order.
    DEVICE static float store_as_f16(uint4 words, uint4 *row, int chunk) {
        Octet octet = Octet::unpack<__nv_bfloat16>(words);
        const float largest = lane_max<T::CHUNKS>(octet.largest_magnitude());
        const int excess = max(__float_as_int(largest) >> 23, 15) - 127 - 14;
#pragma unroll
        for (float &x : octet.value) x *= power_of_two(-excess);
        const uint4 pairs = octet.pack<__half>();
        uint2 *sixteen = reinterpret_cast<uint2 *>(row + chunk / 2 * 2);
        sixteen[chunk % 2] = {pairs.x, pairs.z};
        sixteen[chunk % 2 + 2] = {pairs.y, pairs.w};
        return power_of_two(excess);
    }
};

} // namespace gqa

#endif
