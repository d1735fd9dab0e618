// Planning a call while the previous kernel ends. The schedule and its first piece take 2 us of
// dependent instructions, so they are worked out from bounds that the previous kernel may yet
// change. Once it has ended the bounds are read again, and if any differs the work is done anew.
#ifndef DECODED_KERNELS_CUDA_MLA_HEAD_START_CUH
#define DECODED_KERNELS_CUDA_MLA_HEAD_START_CUH

#include "kernels/gpu/mla/schedule.cuh"

namespace mla {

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
    constexpr int LINE = 128, INDEX_LINES = 16;
    const auto prefetch = [](const operand &tensor, const Stretch &share, int line) {
        const int64_t offset = share.step * this_team() + line * LINE;
        if (line * LINE < share.step + LINE && offset < share.span)
            prefetch_l2(tensor.data + offset);
    };
    if (thread < INDEX_LINES)
        prefetch(p.index, p.index_share, thread);
    else
        prefetch(p.q, p.q_share, thread - INDEX_LINES);
}

// wait_for_previous_grid, start_next_grid and Schedule::open in one, for all threads. A batch that
// needs more than one window gets no head start.
template <int WINDOW>
DEVICE void open_with_head_start(const Params &p, Schedule<WINDOW> &schedule, HeadStart &start) {
    const bool planner = threadIdx.x == blockDim.x - 1;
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
        wait_for_previous_grid();
        start_next_grid();
        const Bounds guess = bounds;
        bounds = schedule.own_bounds(p);
        if (!__syncthreads_or(!checkable || !bounds.same_as(guess))) return;
    }
}

} // namespace mla

#endif
