// Planning a call while the previous kernel ends. The schedule and its first piece take 2 us of
// dependent instructions, so they are worked out from bounds that the previous kernel may yet
// change. Once it has ended the bounds are read again, and if any differs the work is done anew.
#ifndef DECODED_KERNELS_CUDA_ATTENTION_HEAD_START_CUH
#define DECODED_KERNELS_CUDA_ATTENTION_HEAD_START_CUH

#include "kernels/cuda/parts/warpgroup.cuh"
#include "kernels/gpu/attention/schedule.cuh"

namespace attention {

// In shared memory: a cursor's first step.
struct HeadStart {
    Piece piece;
    int slot;
    uint32_t at;
    bool found;
};

template <int WINDOW> class HeadStartCursor : Cursor<WINDOW> {
  public:
    DEVICE HeadStartCursor(const Schedule<WINDOW> &schedule, const HeadStart &start)
        : Cursor<WINDOW>(schedule), start(start) {
        // Where the run misses the window, the schedule's first slot may be anything.
        this->slot = start.found ? UNUSED : max(this->slot, 0);
    }

    DEVICE bool next(const Params &p, Piece &piece) {
        if (this->slot != UNUSED) return Cursor<WINDOW>::next(p, piece);
        piece = start.piece;
        this->slot = start.slot;
        this->at = start.at;
        return true;
    }

    DEVICE static void take_first_step(const Params &p, const Schedule<WINDOW> &schedule,
                                       HeadStart &start) {
        HeadStartCursor cursor(schedule, start);
        start.found = cursor.Cursor<WINDOW>::next(p, start.piece);
        start.slot = cursor.slot;
        start.at = cursor.at;
    }

  private:
    static constexpr int UNUSED = -1; // in place of a slot, until the first step has been given
    const HeadStart &start;
};

// While the block plans, 128 threads warm the L2 with the indices and queries that this team needs
// first if the lengths are equal. If not, some other team needs them.
DEVICE void prefetch_inputs(const Params &p, int thread) {
    constexpr int THREADS = 128, LINE = 128, INDEX_LINES = 16;
    const auto prefetch = [](const operand &tensor, const Stretch &share, int line) {
        const int64_t offset = share.step * this_team() + line * LINE;
        if (line * LINE < share.step + LINE && offset < share.span)
            prefetch_l2(tensor.data + offset);
    };
    if (thread < INDEX_LINES)
        prefetch(p.index, p.index_share, thread);
    else if (thread < THREADS)
        prefetch(p.q, p.q_share, thread - INDEX_LINES);
}

// A schedule that may have been opened too early. All threads make the same calls:
//
//     open;  work that changes nothing;  wait;  loads that change nothing;  read_again;  failed
//
// and open again if it has. A batch that needs more than one window waits at once.
template <int WINDOW> class Guess {
  public:
    DEVICE explicit Guess(const Params &p)
        : unconfirmed(HAS_BULK_COPIES && p.shape.batch <= WINDOW) {
        if (p.settled) start_next_grid();
        prefetch_inputs(p, blockDim.x - 1 - threadIdx.x);
        if (!unconfirmed) wait();
    }

    DEVICE bool pending() const { return unconfirmed; }

    DEVICE void open(const Params &p, Schedule<WINDOW> &schedule) {
        before = schedule.own_bounds(p);
        checkable = schedule.open(p, before);
    }
    DEVICE static void wait() {
        wait_for_previous_grid();
        start_next_grid();
    }
    DEVICE Bounds read_again(const Params &p) const { return Schedule<WINDOW>::own_bounds(p); }

    // In place of `failed`, where the indices are settled. Forgetting frees the registers.
    DEVICE void confirm() {
        unconfirmed = checkable = false;
        before = {};
    }

    // A barrier. A thread may have `doubts` of its own.
    DEVICE bool failed(const Bounds &again, bool doubts = false) {
        doubts = doubts || !checkable || !again.same_as(before);
        confirm();
        return __syncthreads_or(doubts);
    }

  private:
    Bounds before;
    bool unconfirmed, checkable;
};

// Starts a piece's first cache rows on their way to the L2, where a kernel that is still running
// may yet change them. All threads call this, and each warp takes a few rows.
DEVICE void prefetch_rows(const Params &p, const Piece &piece) {
    constexpr int ROWS = 64;
    const int at = threadIdx.x % WARP_SIZE * (blockDim.x / WARP_SIZE) + threadIdx.x / WARP_SIZE;
    if (at >= ROWS || at % p.split.members != this_member()) return;
    const CacheRow row = piece.peek(p, at, piece.fetch(p, at));
    if (row.exists()) bulk_prefetch_l2(row.in(p.cache.kv), p.cache.row_bytes);
}

// wait_for_previous_grid, start_next_grid and Schedule::open in one, for all threads.
template <int WINDOW>
DEVICE void open_with_head_start(const Params &p, Schedule<WINDOW> &schedule, HeadStart &start) {
    const bool planner = threadIdx.x == blockDim.x - 1;
    Guess<WINDOW> guess(p);
#pragma unroll 1
    do {
        if (planner) start.found = false;
        guess.open(p, schedule);
        if (!guess.pending()) return;
        if (planner) HeadStartCursor<WINDOW>::take_first_step(p, schedule, start);
        __syncthreads();
        if (start.found) prefetch_rows(p, start.piece);
        guess.wait();
    } while (!p.settled && guess.failed(guess.read_again(p)));
}

// How a kernel with warpgroups in different roles begins. Gives the thread's warpgroup.
template <class Shared> DEVICE int open_in_groups(const Params &p, Shared &s) {
    if (threadIdx.x == blockDim.x - WARP_SIZE - 1) s.init_barriers();
    open_with_head_start(p, s.schedule, s.head_start);
    return lane_read(threadIdx.x / GROUP_THREADS, 0);
}

} // namespace attention

#endif
