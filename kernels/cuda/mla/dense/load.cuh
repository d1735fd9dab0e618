// The dense kernel's loader, which alone walks the schedule. Warp w fills rows 16 w .. + 15 of
// every stage. Lanes l and l + 16 find one of those rows, and eight lanes share its copy.
#ifndef DECODED_KERNELS_CUDA_MLA_DENSE_LOAD_CUH
#define DECODED_KERNELS_CUDA_MLA_DENSE_LOAD_CUH

#include "kernels/cuda/mla/dense/shared.cuh"
#include "kernels/cuda/parts/row_copies.cuh"

namespace mla::dense {

class Loader : Visitor {
  public:
    DEVICE Loader(const Params &p, Shared &s) : Visitor(p, s) {}

    DEVICE void run() {
        do {
            Piece piece;
            for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
                load_piece(piece);
            begin(Kind::END);
            send_nothing();
        } while (s.schedule.next_window<false>(p));
        wait_for_async_copies();
    }

  private:
    using Copies = RowCopies<Slab::UNITS>;

    DEVICE void load_piece(const Piece &piece) {
        const Place place;
        const int row = WARP_ROWS * place.warp + place.lane % WARP_ROWS;
        int entry = piece.fetch(p, row);
        begin(Kind::QUERIES);
        if (Place().thread == 0) header().piece = piece;
        send_rows(row < piece.rows ? query_at(p, piece.first_row + row) : nullptr);
#pragma unroll 1
        for (uint32_t first = 0; first < piece.count; first += ROWS) {
            const CacheRow found = piece.locate(p, first + row, entry);
            const char *source = found.exists() ? found.in(p.cache.kv) : nullptr;
            entry = piece.fetch(p, first + ROWS + row);
            begin(Kind::TILE);
            send_rows(source);
        }
        begin(Kind::END);
        send_nothing();
    }

    // Once this returns, all of the stage but its back is free.
    DEVICE void begin(Kind kind) const {
        barriers().summed[BACK].wait(ring.parity ^ 1);
        if (Place().thread == 0) header().kind = kind;
    }

    DEVICE void send_front() const {
        arrive_as_warp(barriers().loaded[FRONT]);
        s.barriers[next().slot].summed[FRONT].wait(next().parity ^ 1);
    }

    DEVICE void send_nothing() {
        send_front();
        pass_on(barriers().loaded[BACK]);
    }

    DEVICE void send_rows(const char *found) {
        const Place at;
        const Copies copies(found, at.lane);
        const uint32_t present = __ballot_sync(ALL_LANES, found != nullptr);
        if (at.lane == 0) header().present[at.warp] = present;
        copy<HALF_SLABS>(at, copies, 0, half(FRONT));
        copy<1>(at, copies, SIDES * HALF_SLABS, &tail().keys);
        barriers().loaded[FRONT].await_async_copies();
        send_front();
        copy<HALF_SLABS>(at, copies, HALF_SLABS, half(BACK));
        barriers().loaded[BACK].await_async_copies();
        pass_on(barriers().loaded[BACK]);
    }

    template <int SLABS>
    DEVICE void copy(const Place &at, const Copies &copies, int first_slab, Slab *to) const {
#pragma unroll
        for (int round = 0; round < Copies::ROUNDS; round++) {
            // The swizzle repeats every two rounds.
            const int row = WARP_ROWS * at.warp + Copies::row(at.lane, round % 2);
            uint4 *unit = to->unit(row, at.lane % Slab::UNITS) + round / 2 * 8 * Slab::UNITS;
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                copies.start(round, (first_slab + slab) * Slab::UNITS,
                             unit + Slab::offset(slab, 0, 0));
        }
    }
};

} // namespace mla::dense

#endif
