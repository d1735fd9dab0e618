// Bringing a piece's queries and cache rows to shared memory. Every thread takes part.
#ifndef DECODED_KERNELS_CUDA_GQA_LOAD_CUH
#define DECODED_KERNELS_CUDA_GQA_LOAD_CUH

#include "kernels/cuda/gqa/shared.cuh"
#include "kernels/cuda/parts/row_copies.cuh"
#include "kernels/gpu/formats.cuh"

namespace gqa {

// A warp copies its share of the rows of a tile. Each lane finds one of them, from an index that it
// read a tile earlier. Until `confirm`, the loader changes nothing but its slots.
template <class T> class Loader {
  public:
    using Slot = typename Shared<T>::Slot;

    DEVICE Loader(const Params &p, const Piece &piece)
        : p(p), piece(piece), entry(piece.fetch(p, own(first))),
          copies(keys_in(piece.peek(p, own(first), entry)), T::lane()) {}

    DEVICE int read_again() const { return piece.fetch(p, own(first)); }
    DEVICE bool differs_from(int again) const { return again != entry; }

    DEVICE void confirm() {
        piece.locate(p, own(first), entry);
        entry = piece.fetch(p, own(first + T::STRIDE));
    }

    DEVICE void next_tile() {
        first += T::STRIDE;
        if (first >= piece.count) return;
        copies = Copies(keys_in(piece.locate(p, own(first), entry)), T::lane());
        entry = piece.fetch(p, own(first + T::STRIDE));
    }

    // Each is one group of copies, which past the piece's end is empty.
    DEVICE void start_keys(Slot &slot) const { start(slot, 0); }
    DEVICE void start_values(Slot &slot) const { start(slot, p.values - p.cache.kv.data); }

  private:
    static constexpr int OWN_ROWS = T::APART ? T::TILE : T::TILE / T::WARPS;
    static constexpr int UNITS = T::ROW_BYTES / 16, ROW_LANES = UNITS < 8 ? UNITS : 8;
    using Copies = RowCopies<ROW_LANES, OWN_ROWS * ROW_LANES / WARP_SIZE>;

    const Params &p;
    const Piece &piece;
    uint32_t first = T::first_token(); // of the tile, within the piece
    int entry;
    Copies copies;

    DEVICE static int first_row() { return T::APART ? 0 : T::warp() * OWN_ROWS; }
    DEVICE static uint32_t own(uint32_t tile) { return tile + first_row() + T::lane() % OWN_ROWS; }

    DEVICE const char *keys_in(CacheRow row) const {
        return row.exists() ? row.in(p.cache.kv) + kv_head_offset(p) : nullptr;
    }

    DEVICE void start(Slot &slot, int64_t shift) const {
        const uint64_t policy = T::APART ? evict_first_policy() : evict_normal_policy();
        if (first < piece.count) {
            const int lane = T::lane();
            const uint32_t own =
                shared_address(&slot[first_row() + Copies::row(lane, 0)][lane % ROW_LANES]);
#pragma unroll
            for (int round = 0; round < Copies::ROUNDS; round++) {
                const uint32_t row = own + Copies::row(0, round) * sizeof *slot;
#pragma unroll
                for (int unit = 0; unit < UNITS; unit += ROW_LANES)
                    copies.start(round, unit, row + unit * sizeof(uint4), shift, policy);
            }
        }
        commit_async_copies();
    }
};

// In three steps, between which a block has other things to wait for. Spare rows repeat the last.
template <class T> class Queries {
  public:
    DEVICE Queries(const Params &p, const Piece &piece) {
#pragma unroll
        for (int i = 0; i < T::OWN_CHUNKS; i++) {
            const int row = min(T::own_row(i), piece.rows - 1);
            sources[i] = query_at(p, piece.first_row + row) + 2 * T::own_column();
            if constexpr (T::APART) pin(sources[i]);
        }
    }

    DEVICE void load() {
#pragma unroll
        for (int i = 0; i < T::OWN_CHUNKS; i++) chunks[i] = load_once<uint4>(sources[i]);
    }

    DEVICE void store(Shared<T> &s, float to_log2) const {
        const int chunk = T::own_column() / 8, first = T::own_row(0);
#pragma unroll
        for (int i = 0; i < T::OWN_CHUNKS; i++) {
            if (T::ROW_STEP > T::ROWS && first >= T::ROWS) break;
            uint4 *row = s.queries[first + i * T::ROW_STEP];
            float lacks = 1;
            if constexpr (T::FP8)
                lacks = store_as_f16(chunks[i], row, chunk);
            else
                row[chunk] = chunks[i];
            if (chunk == 0) s.to_log2[first + i * T::ROW_STEP] = to_log2 * lacks;
        }
    }

  private:
    const char *sources[T::OWN_CHUNKS];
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
