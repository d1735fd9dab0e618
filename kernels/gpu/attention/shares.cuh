// What a block of the merge kernel has to add up, and how it learns that.
//
// With dependent launch it works that out for itself, while its twin in the attention kernel runs.
// Without, those 2 us would come after the twin's end. So the twin, which has the same pieces,
// hands its shares over in the workspace.
#ifndef DECODED_KERNELS_GPU_ATTENTION_SHARES_CUH
#define DECODED_KERNELS_GPU_ATTENTION_SHARES_CUH

#include "kernels/gpu/attention/schedule.cuh"

namespace attention {

// What a block merges for one of its pieces.
struct Share {
    int pieces;            // of the pass
    uint32_t first, start; // piece 0's partials, and piece i's at start + i * step
    uint32_t step;
    int first_row;
    int begin, end; // chunks of eight columns, counted along the block's query rows
};

DEVICE Share share_of(const Params &p, const Piece &piece, uint32_t total) {
    const uint32_t units = units_in(p, piece.length);
    Share share;
    int number;
    if (p.split.piece_limit > 0) {
        const uint32_t size = fixed_piece_units(p, units);
        share.pieces = (units + size - 1) / size;
        number = units_in(p, piece.begin) / size;
        share.first = share.start = fixed_partial(p, 0, piece.first_row);
        share.step = fixed_partial(p, 1, 0);
    } else {
        // The bounds matter only if the lengths changed while the schedule read them.
        const int first_team = min(team_holding(p, total, piece.pass_start), this_team());
        const int last_team = team_holding(p, total, piece.pass_start + units - 1);
        share.pieces = min(max(last_team, this_team()), p.split.teams - 1) - first_team + 1;
        number = this_team() - first_team;
        share.first = balanced_partial(p, first_team, true);
        share.start = balanced_partial(p, first_team, false);
        share.step = balanced_partial(p, first_team + 1, false) - share.start;
    }
    share.first_row = piece.first_row;
    const int chunks = piece.rows * (p.shape.value_columns / 8);
    share.begin = chunks * number / share.pieces;
    share.end = chunks * (number + 1) / share.pieces;
    return share;
}

struct alignas(32) Handover {
    // A balanced run has at most a piece that continues a pass and one that opens a pass. A share
    // of no pieces stands for none.
    Share of[2];
    int bad_call, has_idle_queries;
};

// Null unless the call hands its shares over.
DEVICE Handover *own_handover(const Params &p) {
    return !MAY_START_EARLY && p.handovers ? p.handovers + block_number() : nullptr;
}

DEVICE bool is_handing_warp(const Params &p) {
    return own_handover(p) && this_thread() >= blockDim.x - LANES;
}

// An attention block calls the next three, from its last warp at least: once its schedule is open,
// for each piece, and at its end.

DEVICE void open_handover(const Params &p) {
    if (!is_handing_warp(p) || this_thread() % LANES > 0) return;
    for (Share &share : own_handover(p)->of) share.pieces = 0;
}

DEVICE void hand_over(const Params &p, const Piece &piece, uint32_t total) {
    if (is_handing_warp(p) && this_thread() % LANES == 0 && !piece.whole)
        own_handover(p)->of[piece.begin == 0] = share_of(p, piece, total);
}

// Usually every query has cache rows, and the merge kernel need not read the requests at all.
template <int WINDOW> DEVICE void close_handover(const Params &p, const Schedule<WINDOW> &s) {
    if (!is_handing_warp(p)) return;
    const int lane = this_thread() % LANES, known = p.shape.batch <= WINDOW ? p.shape.batch : 0;
    uint32_t busy = 0;
#pragma unroll 1
    for (int slot = lane; slot < known; slot += LANES)
        if (s.requests[slot].length > 0) busy += s.requests[slot].queries;
    busy = running_sum(busy, lane);
    if (lane < LANES - 1) return;
    own_handover(p)->bad_call = s.bad_call;
    own_handover(p)->has_idle_queries = s.bad_call || busy != p.shape.tokens;
}

} // namespace attention

#endif
