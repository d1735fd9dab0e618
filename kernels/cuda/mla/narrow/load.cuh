// The narrow kernel's shared memory, and the four warps that fill it.
//
// Each warp owns a quarter of the rows of every tile, and each lane one row of this tile or of one
// just after it: the lane reads and checks the row's index and starts one bulk copy. Indices are
// read a round ahead. A row that does not exist is marked and becomes zeros, since a weight of 0
// would not hide a NaN left in the stage.
//
// These warps alone walk the schedule. A block's first piece is a guess (see head_start.cuh), which
// they check while its first rows arrive. If it was wrong, its results are dropped.
#ifndef DECODED_KERNELS_CUDA_MLA_NARROW_LOAD_CUH
#define DECODED_KERNELS_CUDA_MLA_NARROW_LOAD_CUH

#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/cuda/mla/narrow/formats.cuh"
#include "kernels/cuda/parts/copies.cuh"
#include "kernels/cuda/parts/ring.cuh"
#include "kernels/gpu/attention/shares.cuh"
#include "kernels/gpu/wait.cuh"

namespace mla {

// A place in a ring, in one register.
template <int SLOTS> struct Turn {
    uint32_t count = 0; // of two laps

    DEVICE int slot() const { return count % SLOTS; }
    DEVICE operator RingPlace() const { return {slot(), count >= SLOTS}; }
    DEVICE void advance() { count = (count + 1) % (2 * SLOTS); }
};

// For a block of ROWS query rows and WARPS computing warps, and stages of TILE cache rows. The
// schedule has a WINDOW of requests.
template <class CacheFormat, int ROWS_, int WARPS_, int TILE_, int STAGES_, int WINDOW_>
struct alignas(128) NarrowShared {
    using Format = CacheFormat;
    static constexpr int ROWS = ROWS_, WARPS = WARPS_, TILE = TILE_, STAGES = STAGES_;
    static constexpr int WINDOW = WINDOW_;
    using Present = std::conditional_t<TILE == 64, uint16_t, uint8_t>;

    char stages[STAGES][TILE][Format::PITCH];
    float dots[4][ROWS][TILE + 4]; // by quarter of the key
    uint16_t weights[Format::TERMS * ROWS][TILE + 8];
    float gains[ROWS][4]; // from a quarter's dot product to its part of a score
    float cache_scale, shrink[ROWS];
    float2 totals[ROWS];   // what normalises a row, and its log2_sum
    char *places[2][ROWS]; // of the results, null for a spare row
    // Each loading warp has its own copy. A piece of no rows closes the schedule's window.
    Piece pieces[2][GROUP_WARPS];
    alignas(8) Present present[STAGES][GROUP_WARPS]; // a bit for each row that exists
    RingBarriers<STAGES> barriers;
    RingBarriers<2> mail;
    Mbarrier checked; // the guess, so that `wrong` may be read
    bool wrong;
    Schedule<WINDOW> schedule;

    DEVICE bool guess_held() {
        checked.wait(0);
        return !wrong;
    }

    DEVICE void init_barriers(bool doubted) {
        barriers.init(GROUP_WARPS, 1);
        mail.init(GROUP_WARPS, WARPS);
        checked.init(1);
        if (!doubted) checked.arrive();
        fence_mbarrier_init();
    }
};

template <class S> class Loader {
  public:
    DEVICE Loader(const Params &params, S &shared, bool guessed)
        : p(params), s(shared), guessed(guessed) {}

    DEVICE void run() {
        do {
            checkable = s.schedule.open(p, s.schedule.own_bounds(p));
            wrong = false;
            if (Place().thread == 0) s.wrong = false;
            open_handover(p);
            do {
                Piece piece;
                for (Cursor cursor(s.schedule); !wrong && cursor.next(p, piece);) {
                    const Piece &kept = announce(piece);
                    load(kept);
                    hand_over(p, kept, s.schedule.total);
                }
                announce({});
                if (guessed) Guess<S::WINDOW>::wait(), check(false);
            } while (!wrong && s.schedule.template next_window<(S::WARPS < 8)>(p));
        } while (wrong);
        close_handover(p, s.schedule);
        finish_runs();
    }

  private:
    using Format = typename S::Format;
    static constexpr int TILE = S::TILE, OWN_ROWS = TILE / GROUP_WARPS, BARRIER = 2;
    static constexpr uint32_t ROUND = GROUP_THREADS; // cache rows, one to a lane
    static constexpr uint32_t EARLY_ROWS = 64;       // of a guess, which the L2 is asked for

    const Params &p;
    S &s;
    bool guessed; // until the previous kernel has ended
    bool checkable, wrong;
    Turn<S::STAGES> ring;
    Turn<2> mail;

    DEVICE static uint32_t own_row(const Place &at) { // within a round
        return at.lane / OWN_ROWS * TILE + OWN_ROWS * at.warp + at.lane % OWN_ROWS;
    }

    // Gives the warp's copy, which saves registers.
    DEVICE const Piece &announce(const Piece &piece) {
        const Place at;
        Piece &copy = s.pieces[mail.slot()][at.warp];
        s.mail.wait_until_empty(mail);
        if (at.lane == 0) copy = piece, s.mail.full_at(mail).arrive();
        __syncwarp();
        mail.advance();
        return copy;
    }

    DEVICE void load(const Piece &piece) {
        const Place at;
        int entry = piece.fetch(p, own_row(at));
        if (!guessed) prefetch_queries(piece, at);
#pragma unroll 1
        for (uint32_t first = 0; first < piece.count; first += ROUND) {
            const uint32_t own = first + own_row(at);
            const CacheRow row = piece.peek(p, own, entry);
            const char *source = row.in(p.cache.kv);
            if (guessed && row.exists() && own < EARLY_ROWS && this_member() == 0)
                bulk_prefetch_l2(source, Format::ROW_BYTES);
            int next = piece.fetch(p, own + ROUND);
            wait_with_addresses(source);
            start_next_grid();
            load_round(at, row, source, (min(piece.count - first, ROUND) + TILE - 1) / TILE);
            if (guessed) {
                next = piece.fetch(p, own + ROUND);
                check(piece.fetch(p, own) != entry);
            }
            if (!wrong && !row.exists()) piece.locate(p, own, entry);
            entry = next;
        }
    }

    DEVICE void prefetch_queries(const Piece &piece, const Place &at) const {
        const int row = GROUP_WARPS * at.lane + at.warp;
        if (row < piece.rows)
            bulk_prefetch_l2(query_at(p, piece.first_row + row),
                             p.q.dtype == DCD_E4M3 ? MLA_KEY : 2 * MLA_KEY);
    }

    // Once the previous kernel has ended. A thread may have `doubts` of its own.
    DEVICE void check(bool doubts) {
        guessed = false;
        if (p.settled) return;
#pragma unroll 1
        for (int request = Place().thread; request < p.shape.batch; request += GROUP_THREADS)
            doubts |= s.schedule.has_changed(p, request);
        wrong = any_in_group(BARRIER, doubts || !checkable);
        if (Place().thread == 0) s.wrong = wrong, s.checked.arrive();
    }

    DEVICE void load_round(const Place &at, CacheRow row, const char *source, int tiles) {
        const uint32_t existing = __ballot_sync(ALL_LANES, row.exists());
        typename Format::Scales scales;
        if (row.exists()) scales.load(row.in(p.cache.scale));
        // Early eviction keeps the partials in the L2, and speeds up long reads of whole lines.
        const bool early = p.shape.batch < p.split.teams || Format::ROW_BYTES % 128 == 0;
        const uint64_t policy = early ? evict_first_policy() : evict_normal_policy();
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++, ring.advance()) {
            const uint32_t present = existing >> tile * OWN_ROWS & ((1u << OWN_ROWS) - 1);
            const bool mine = at.lane / OWN_ROWS == tile;
            char *target = s.stages[ring.slot()][row_of(OWN_ROWS * at.warp + at.lane % OWN_ROWS)];
            s.barriers.wait_until_empty(ring);
            if (mine && !row.exists()) clear_row(target);
            if (mine) Format::store_scales(target, scales);
            __syncwarp();
            if (at.lane == 0) s.present[ring.slot()][at.warp] = present;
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
