#include "daemon/slices.h"

#include "proto/wire/local.h"

enum { SLICE_NS = 1000000, STEPS_UNTIMED = 8 };

static bool run_slice(sliced *work) {
    const uint64_t end = now_ns() + SLICE_NS;
    for (unsigned steps = 1;; steps++) {
        const step_result result = work->step(work->context);
        if (result != STEP_MORE) return result == STEP_LAST;
        if (steps % STEPS_UNTIMED == 0 && now_ns() > end) return false;
    }
}

static void on_closed(uv_handle_t *turn) {
    const sliced *work = turn->data;
    work->done(work->context);
}

static void on_turn(uv_idle_t *turn) {
    if (run_slice(turn->data)) uv_close((uv_handle_t *)turn, on_closed);
}

bool slices_start(sliced *work, uv_loop_t *loop) {
    if (run_slice(work)) return true;
    uv_idle_init(loop, &work->turn);
    work->turn.data = work;
    uv_idle_start(&work->turn, on_turn);
    return false;
}
