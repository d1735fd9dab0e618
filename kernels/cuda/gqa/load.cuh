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
        : p(p), piece(piece), entry(piece.fetch(p, own(first))) {
        aim(piece.peek(p, own(first), entry));
    }

    DEVICE int read_again() const { return piece.fetch(p, own(first)); }
    DEVICE bool differs_from(int again) const { return again != entry; }

    DEVICE void confirm() {
        piece.locate(p, own(first), entry);
        entry = piece.fetch(p, own(first + T::STRIDE));
    }

    DEVICE void next_tile() {
        first += T::STRIDE;
        even = false;
        if (first >= piece.count) return;
        aim(piece.locate(p, own(first), entry));
        entry = piece.fetch(p, own(first + T::STRIDE));
    }

    // Each is one group of copies, which past the piece's end is empty.
    DEVICE void start_keys(Slot &slot) const { start(slot, 0); }
    DEVICE void start_values(Slot &slot) const { start(slot, p.values - p.cache.kv.data); }

  private:
    static constexpr int OWN_ROWS = T::STRIDE / T::WARPS;
    static constexpr int UNITS = T::ROW_BYTES / 16, ROW_LANES = UNITS < 8 ? UNITS : 8;
    // Where registers allow, holding every round's address starts a small call's copies soonest.
    static constexpr bool HOLDS = T::ROWS == 8 && T::COLUMNS == 256;
    static_assert(OWN_ROWS <= WARP_SIZE);
    using Copies = RowCopies<ROW_LANES, OWN_ROWS * ROW_LANES / WARP_SIZE>;

    const Params &p;
    const Piece &piece;
    const uint32_t thread = T::thread(), lane = thread % WARP_SIZE;
    uint32_t first = T::first_token(); // of the tile, within the piece
    int entry;
    Copies held = Copies::evenly(nullptr, 0);
    const char *keys; // of the lane's row, or null; if `even`, its first source
    bool even;        // the warp's rows all exist, in one page

    DEVICE int first_row() const { return T::APART ? 0 : thread / WARP_SIZE * OWN_ROWS; }
    DEVICE uint32_t own(uint32_t tile) const { return tile + first_row() + lane % OWN_ROWS; }

    DEVICE void aim(CacheRow row) {
        keys = row.exists() ? row.in(p.cache.kv) + kv_head_offset(p) : nullptr;
        if constexpr (HOLDS) {
            held = Copies(keys, lane);
            return;
        }
        even = !any_lane(!row.exists() || row.offset < lane % OWN_ROWS);
        if (even) keys = Copies::first_source(keys, lane);
    }

    DEVICE void start(Slot &slot, int64_t shift) const {
        const uint64_t policy = T::APART ? evict_first_policy() : evict_normal_policy();
        const uint32_t own =
            shared_address(&slot[first_row() + Copies::row(lane, 0)][lane % ROW_LANES]);
        const auto copy = [&](const Copies &copies) {
#pragma unroll
            for (int round = 0; round < Copies::ROUNDS; round++) {
                const uint32_t row = own + Copies::row(0, round) * sizeof *slot;
#pragma unroll
                for (int unit = 0; unit < UNITS; unit += ROW_LANES)
                    copies.start(round, unit, row + unit * sizeof(uint4), HOLDS ? shift : 0,
                                 policy);
            }
        };
        if (HOLDS) {
            if (first < piece.count) copy(held);
        } else if (even) {
            copy(Copies::evenly(keys + shift, p.cache.kv.stride[1]));
        } else if (any_lane(first < piece.count)) {
            copy(Copies(keys ? keys + shift : nullptr, lane));
        }
        commit_async_copies();
    }
};

// In three steps, between which a block has other things to wait for. Spare rows repeat the last.
template <class T> class Queries {
  public:
    DEVICE Queries(const Params &p, const Piece &piece) {
#pragma unroll
        for (int i = 0; i < T::OWN_ROWS; i++) {
            const int row = min(start.row + i * T::ROW_STEP, piece.rows - 1);
            sources[i] = query_at(p, piece.first_row + row) + 2 * start.column;
            pin(sources[i]);
        }
    }

    DEVICE void load() {
#pragma unroll
        for (int n = 0; n < T::OWN_ROWS * T::RUN; n++)
            runs[n / T::RUN][n % T::RUN] =
                load_once<uint4>(sources[n / T::RUN] + n % T::RUN * 2 * T::COLUMN_STEP);
    }

    DEVICE void store(const Params &p, const Piece &piece, Shared<T> &s, float to_log2) const {
        if (const int row = start.thread; row < T::ROWS)
            s.visible[row] = piece.visible(p, min(row, piece.rows - 1));
#pragma unroll
        for (int i = 0; i < T::OWN_ROWS; i++) {
            const int row = start.row + i * T::ROW_STEP;
            if (T::ROW_STEP > T::ROWS && row >= T::ROWS) break;
            float lacks = 1;
            if constexpr (T::FP8) {
                lacks = store_as_f16(runs[i], s.queries[row]);
            } else {
#pragma unroll
                for (int j = 0; j < T::RUN; j++) s.queries[row][chunk(j)] = runs[i][j];
            }
            if (start.column == 0) s.to_log2[row] = to_log2 * lacks;
        }
    }

  private:
    const typename T::Start start;
    const char *sources[T::OWN_ROWS];
    uint4 runs[T::OWN_ROWS][T::RUN];

    DEVICE uint32_t chunk(int j) const { return start.column / 8 + j * T::GROUP_LANES; }

    // A power of two puts the row's largest value just below 2^15; the result undoes that. A lane
    // gets four adjacent bytes of a key where mma means columns 2 t, 2 t + 1, 2 t + 8 and 2 t + 9,
    // so each 16 columns of the query are put in that order.
    DEVICE float store_as_f16(const uint4 (&run)[T::RUN], uint4 *row) const {
        Octet octets[T::RUN];
        float largest = 0;
#pragma unroll
        for (int j = 0; j < T::RUN; j++) {
            octets[j] = Octet::unpack<__nv_bfloat16>(run[j]);
#pragma unroll
            for (float x : octets[j].value) largest = fmaxf(largest, fabsf(x));
        }
        const int excess =
            max(__float_as_int(lane_max<T::ROW_LANES>(largest)) >> 23, 15) - 127 - 14;
#pragma unroll
        for (int j = 0; j < T::RUN; j++) {
#pragma unroll
            for (float &x : octets[j].value) x *= power_of_two(-excess);
            const uint4 pairs = octets[j].template pack<__half>();
            uint2 *half = reinterpret_cast<uint2 *>(row + chunk(0) / 2 * 2 + j * T::GROUP_LANES) +
                          chunk(0) % 2;
            half[0] = {pairs.x, pairs.z};
            half[2] = {pairs.y, pairs.w};
        }
        return power_of_two(excess);
    }
};

} // namespace gqa

#endif
