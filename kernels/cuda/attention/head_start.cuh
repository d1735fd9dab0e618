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
        : Cursor<WINDOW>(schedule), start(start), unused(start.found) {}

    DEVICE bool next(const Params &p, Piece &piece) {
        if (!unused) return Cursor<WINDOW>::next(p, piece);
        piece = start.piece;
        this->slot = start.slot;
        this->at = start.at;
        unused = false;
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
    const HeadStart &start;
    bool unused;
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

// Starts the piece's first cache rows on their way to the L2, where a kernel that is still running
// may yet change them. All threads call this, and each warp takes a few rows.
DEVICE void prefetch_rows(const Params &p, const Piece &piece) {
    const int at = threadIdx.x % WARP_SIZE * (blockDim.x / WARP_SIZE) + threadIdx.x / WARP_SIZE;
    if (at >= min(piece.count, p.early_rows)) return;
    if (p.split.member_rows > 0 && at % p.split.members != this_member()) return;
    const CacheRow row = RowList::peek(p, piece.begin + at, piece.fetch(p, at));
    if (!row.exists()) return;
    const char *keys = row.in(p.cache.kv) + kv_head_offset(p);
    bulk_prefetch_l2(keys, p.cache.row_bytes);
    if (p.values) bulk_prefetch_l2(p.values + (keys - p.cache.kv.data), p.cache.row_bytes);
}

// wait_for_previous_grid, start_next_grid and Schedule::open in one, for all threads. A batch that
// needs more than one window gets no head start.
template <int WINDOW>
DEVICE void open_with_head_start(const Params &p, Schedule<WINDOW> &schedule, HeadStart &start) {
    const bool planner = threadIdx.x == blockDim.x - 1;
    prefetch_inputs(p, blockDim.x - 1 - threadIdx.x);
    bool waited = p.shape.batch > WINDOW;
    if (waited) {
        wait_for_previous_grid();
        start_next_grid();
    }
    Bounds bounds = schedule.own_bounds(p);
#pragma unroll 1
    for (;; waited = true) {
        if (planner) start.found = false;
        const bool checkable = schedule.open(p, bounds);
        if (waited) return;
        if (planner) HeadStartCursor<WINDOW>::take_first_step(p, schedule, start);
        __syncthreads();
        if (start.found) prefetch_rows(p, start.piece);
        wait_for_previous_grid();
        start_next_grid();
        if (p.settled) return;
        const Bounds guess = bounds;
        bounds = schedule.own_bounds(p);
        if (!__syncthreads_or(!checkable || !bounds.same_as(guess))) return;
    }
}

// How a kernel with warpgroups in different roles begins. Gives the thread's warpgroup.
template <class Shared> DEVICE int open_in_groups(const Params &p, Shared &s) {
    if (threadIdx.x == blockDim.x - WARP_SIZE - 1) s.init_barriers();
    open_with_head_start(p, s.schedule, s.head_start);
    return lane_read(threadIdx.x / GROUP_THREADS, 0);
}

} // namespace attention

#endif
