// What the dense kernel's warpgroups share: a ring of stages that each of them visits in turn.
//
// A stage's rows come in three parts. The *front* and the *back* are the values' two halves, and
// the *tail* is the keys' last 64 columns. Five halves fit, so each back takes the place of the
// front two stages earlier, and is loaded later than the rest of its stage.
#ifndef DECODED_KERNELS_CUDA_MLA_DENSE_SHARED_CUH
#define DECODED_KERNELS_CUDA_MLA_DENSE_SHARED_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/cuda/mla/row_end.cuh"
#include "kernels/cuda/parts/ring.cuh"
#include "kernels/cuda/parts/tiles.cuh"

namespace mla::dense {

// A stage has room for this many rows: a tile's cache rows, or a block's query rows.
constexpr int ROWS_SHIFT = 6, ROWS = 1 << ROWS_SHIFT;
constexpr int STAGES = 3, HALVES = 5;
constexpr int HALF_SLABS = MLA_VALUE / 2 / Slab::COLUMNS;
enum Side { FRONT, BACK, SIDES };

// A piece is QUERIES, its tiles, then END. One more END closes the schedule's window.
enum class Kind : int { QUERIES, TILE, END };

union Tail {
    Slab keys, weights; // the scorer replaces one with the other
    RowEnd ends[ROWS];  // with END
};

struct Header {
    Kind kind;
    alignas(8) uint16_t present[GROUP_WARPS]; // a bit for each row that exists
    union {
        Piece piece;        // with QUERIES
        bool whole;         // with END
        float shrink[ROWS]; // with TILE: the scorer's factor for each row's earlier sums
    };
};

// A stage's way: each side is loaded, the keys are multiplied, the weights are written, and each
// side is summed.
struct Barriers {
    Mbarrier loaded[SIDES], multiplied, scored, summed[SIDES];
};

struct Shared {
    Slab halves[HALVES][HALF_SLABS], query_back[HALF_SLABS];
    Tail tails[STAGES];
    Header headers[STAGES];
    Barriers barriers[STAGES];
    Piece pieces[GROUP_WARPS]; // that the scorer's warps are at
    Schedule<GROUP_THREADS> schedule;
    HeadStart head_start;

    DEVICE void init_barriers() {
#pragma unroll
        for (Barriers &stage : barriers) {
            stage.multiplied.init(GROUP_WARPS);
            stage.scored.init(GROUP_WARPS);
#pragma unroll
            for (int side = 0; side < SIDES; side++) {
                stage.loaded[side].init(GROUP_WARPS);
                stage.summed[side].init(GROUP_WARPS);
            }
        }
        fence_mbarrier_init();
    }
};

// A warpgroup's place in the ring.
class Visitor {
  protected:
    const Params &p;
    Shared &s;
    Ring<STAGES> ring;

    DEVICE Visitor(const Params &p, Shared &s) : p(p), s(s) {}

    DEVICE Slab *half(int side) const { return s.halves[wrapped(front + side)]; }
    DEVICE Tail &tail() const { return s.tails[ring.slot]; }
    DEVICE Header &header() const { return s.headers[ring.slot]; }
    DEVICE Barriers &barriers() const { return s.barriers[ring.slot]; }

    DEVICE Ring<STAGES> next() const {
        Ring<STAGES> next = ring;
        next.advance();
        return next;
    }

    DEVICE Kind receive(Mbarrier &ready) const {
        ready.wait(ring.parity);
        return static_cast<Kind>(__shfl_sync(ALL_LANES, static_cast<int>(header().kind), 0));
    }
    DEVICE void pass_on(Mbarrier &done) {
        arrive_as_warp(done);
        ring.advance();
        front = wrapped(front + SIDES);
    }

  private:
    int front = 0;

    DEVICE static int wrapped(int half) { return half < HALVES ? half : half - HALVES; }
};

} // namespace mla::dense

#endif
