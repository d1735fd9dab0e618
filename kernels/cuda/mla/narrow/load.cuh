// The narrow kernel's shared memory, and the four warps that fill it.
//
// Each warp owns a quarter of the rows of every tile, and each lane one row of this tile or of one
// just after it: the lane reads and checks the row's index and starts one bulk copy. Indices are
// read a round ahead. A row that does not exist is marked and becomes zeros, since a weight of 0
// would not hide a NaN left in the stage.
#ifndef DECODED_KERNELS_CUDA_MLA_NARROW_LOAD_CUH
#define DECODED_KERNELS_CUDA_MLA_NARROW_LOAD_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/cuda/mla/narrow/formats.cuh"
#include "kernels/cuda/parts/copies.cuh"
#include "kernels/cuda/parts/ring.cuh"

namespace mla {

constexpr int NARROW_ROWS = 16; // query rows of a block: those of one mma
constexpr int COMPUTE_WARPS = 8, LOAD_WARPS = 4;
constexpr int COMPUTE_THREADS = COMPUTE_WARPS * WARP_SIZE;

template <class Format> struct alignas(128) NarrowShared {
    static constexpr int TILE = Format::TILE, STAGES = Format::STAGES;

    typename Format::Stage stages[STAGES];
    float scores[4][NARROW_ROWS][TILE + 8]; // by quarter of the key
    uint16_t weights[Format::TERMS * NARROW_ROWS][TILE + 8];
    float shrink[NARROW_ROWS];
    float2 totals[NARROW_ROWS];
    uint16_t present[STAGES][LOAD_WARPS]; // a bit for each row of the warp's quarter
    RingBarriers<STAGES> barriers;
    Mbarrier q_full, q_empty;
    Schedule<COMPUTE_THREADS> schedule;
    HeadStart head_start;
    // With HAS_WGMMA only. Other chips may have no room, and read the queries where they are.
    alignas(128) char q[NARROW_ROWS][2 * MLA_KEY + 32];

    DEVICE void init_barriers() {
        barriers.init(LOAD_WARPS, 1);
        q_full.init(LOAD_WARPS);
        q_empty.init(COMPUTE_WARPS);
        fence_async_proxy();
    }
};

template <class Format> class Loader {
  public:
    DEVICE Loader(const Params &params, NarrowShared<Format> &shared, int warp_)
        : p(params), s(shared), warp(warp_), lane(threadIdx.x % WARP_SIZE),
          token(OWN_ROWS * warp + lane % OWN_ROWS) {}

    DEVICE void load(const Piece &piece) {
        const uint32_t own = lane / OWN_ROWS * TILE + token;
        int entry = piece.fetch(p, own);
        const char *query = query_at(p, piece.first_row + own_query());
        pin(query);
        wait_for_previous_grid();
        if (HAS_WGMMA) load_queries(piece, query);
#pragma unroll 1
        for (uint32_t first = 0; first < piece.count; first += ROUND) {
            const uint32_t at = first + own;
            const CacheRow row = piece.locate(p, at, entry);
            entry = piece.fetch(p, at + ROUND);
            load_round(row, (min(piece.count - first, ROUND) + TILE - 1) / TILE);
        }
    }

  private:
    static constexpr int TILE = Format::TILE, OWN_ROWS = TILE / LOAD_WARPS;
    static constexpr uint32_t ROUND = LOAD_WARPS * WARP_SIZE; // cache rows, one to a lane

    const Params &p;
    NarrowShared<Format> &s;
    const int warp, lane, token;
    Ring<Format::STAGES> ring;
    int q_parity = 0;

    DEVICE int own_query() const { return LOAD_WARPS * lane + warp; }

    DEVICE void load_queries(const Piece &piece, const char *source) {
        const int bytes = p.q.dtype == DCD_E4M3 ? MLA_KEY : 2 * MLA_KEY;
        s.q_empty.wait(q_parity ^= 1);
        const int count = (piece.rows + LOAD_WARPS - 1 - warp) / LOAD_WARPS;
        if (lane == 0) s.q_full.arrive_expecting(count * bytes);
        __syncwarp();
        if (lane < count) bulk_copy(s.q[own_query()], source, bytes, s.q_full);
        __syncwarp();
    }

    DEVICE void load_round(CacheRow row, int tiles) {
        const char *source = row.in(p.cache.kv);
        const uint32_t existing = __ballot_sync(ALL_LANES, row.exists());
        typename Format::Scales scales;
        if (row.exists()) scales.load(row.in(p.cache.scale));
        // Early eviction keeps the partials in the L2, and speeds up long reads of whole lines.
        const bool early = p.shape.batch < p.split.teams || Format::ROW_BYTES % 128 == 0;
        const uint64_t policy = early ? evict_first_policy() : evict_normal_policy();
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++, ring.advance()) {
            const uint32_t present = existing >> tile * OWN_ROWS & ((1u << OWN_ROWS) - 1);
            const bool mine = lane / OWN_ROWS == tile;
            char *target = s.stages[ring.slot].rows[row_of(token)];
            s.barriers.wait_until_empty(ring);
            if (mine && !row.exists()) clear_row(target);
            if (mine) Format::store_scales(target, scales);
            __syncwarp();
            if (lane == 0) s.present[ring.slot][warp] = present;
            copy_lanes_rows<OWN_ROWS, Format::ROW_BYTES>(present << tile * OWN_ROWS,
                                                         tile * OWN_ROWS, target, source,
                                                         s.barriers.full_at(ring), policy);
            __syncwarp();
        }
    }

    DEVICE static void clear_row(char *row) {
#pragma unroll 2
        for (int i = 0; i < Format::ROW_BYTES / 16; i++) reinterpret_cast<uint4 *>(row)[i] = {};
        fence_async_proxy();
    }
};

} // namespace mla

#endif
