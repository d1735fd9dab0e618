// The attention kernel for few query rows on an mxfp4 cache, where instructions are scarcer than
// bytes. It widens each code once: the result is a key in registers, and a value in shared memory.
//
// Two warpgroups take a piece's tiles in turn and never wait for each other (group.cuh). A
// third brings them their rows (load.cuh). At the piece's end the two join their shares.
#include "kernels/cuda/attention/head_start.cuh"
#include "kernels/cuda/mla/kernels.h"
#include "kernels/cuda/mla/mxfp4/group.cuh"
#include "kernels/cuda/mla/query.cuh"
#include "kernels/gpu/attention/results.cuh"

namespace mla {
namespace mxfp4 {
namespace {

constexpr int COMPUTE_THREADS = GROUPS * GROUP_THREADS, THREADS = COMPUTE_THREADS + GROUP_THREADS;
// 128 a thread at launch leave the merge kernel its registers.
constexpr int LAUNCH_REGISTERS = 128, COMPUTE_REGISTERS = 168, LOAD_REGISTERS = 48;

struct Shared {
    GroupShared groups[GROUPS];
    Landing landings[GROUPS];
    Queries queries;
    float row_scales[ROWS];
    Piece pieces[COMPUTE_THREADS / WARP_SIZE]; // by warp, to spare their registers
    Schedule<COMPUTE_THREADS> schedule;
    HeadStart head_start;

    DEVICE void init_barriers() {
        for (Landing &landing : landings) landing.init_barriers();
    }
};
static_assert(sizeof(Shared) + MERGE_SHARED_BYTES < MOST_SHARED_BYTES);

// The query's columns in the order in which a lane widens the key's.
struct KeyOrder {
    static constexpr kv_format ID = KV_MXFP4;

    DEVICE static int key_column(int t, int run) {
        return run < 4 * QUARTERS ? run / 4 * 128 + 32 * t + run % 4 * 8 : 32 * run + 8 * t;
    }
    DEVICE static uint4 order(uint4 run) { return pair_as_e2m1(run); }
};

// By two warps of the second group, which is the more likely to have no tile.
DEVICE void load_queries(const Params &p, const Piece &piece, Shared &s, int group) {
    const Place at;
    const int block = at.warp;
    if (group == 0 || block >= ROWS / 8) return;
    // Spare rows repeat the last one, and their results are dropped.
    const int row = 8 * block + at.g;
    const float scale = p.sm_scale * LOG2_E * scalar_or_one(p.q_scale, p.q.dtype == DCD_E4M3);
    const QueryPart<KeyOrder> part(p, query_at(p, piece.first_row + min(row, piece.rows - 1)),
                                   at.t);
    part.store(s.queries, block, at.lane);
    if (at.t == 0) s.row_scales[row] = scale * part.scale();
    fence_async_proxy();
}

// A warp takes 64 columns. Lanes l and l + 16 take a query row, eight columns in turn.
DEVICE void store_results(const Params &p, const Piece &piece, const Shared &s, int group) {
    constexpr int RUNS = PARTIAL_GROUP / 16;
    const Share &a = s.groups[0].share, &b = s.groups[1].share;
    const Place at;
    const int row = at.lane % ROWS, warp = group * GROUP_WARPS + at.warp;
    const int first_column = PARTIAL_GROUP * warp + at.lane / ROWS * 8;
    const float reference = fmaxf(a.references[row], b.references[row]);
    const float of_a = fast_exp2(a.references[row] - reference);
    const float of_b = fast_exp2(b.references[row] - reference);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < GROUP_WARPS; i++)
        sum += moved_sum(a.weight_sums[row][i], a.references[row], reference) +
               moved_sum(b.weight_sums[row][i], b.references[row], reference);
    float runs[RUNS][8], bound = 0;
#pragma unroll
    for (int i = 0; i < 8 * RUNS; i++) {
        const int column = first_column + i / 8 * 16 + i % 8;
        runs[i / 8][i % 8] = a.sums[row][column] * of_a + b.sums[row][column] * of_b;
        bound = fmaxf(bound, fabsf(runs[i / 8][i % 8]));
    }
    bound = fmaxf(bound, lane_xor(bound, ROWS));
    if (row >= piece.rows) return;
    const ResultRow<MLA_VALUE> result(p, piece, row, sum == 0 ? 0 : SUM_UNIT / sum, bound);
#pragma unroll
    for (int run = 0; run < RUNS; run++) result.store(first_column + 16 * run, runs[run]);
    if (at.lane < ROWS) result.finish(p, piece, row, warp, reference + (__log2f(sum) + SUM_SHIFT));
}

DEVICE void compute(const Params &p, Shared &s, int number) {
    const auto sync = [] { named_barrier_sync(1 + GROUPS, COMPUTE_THREADS); };
    Group group(p, s.groups[number], s.landings[number], number);
    do {
        Piece piece;
        for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);) {
            Piece &kept = s.pieces[number * GROUP_WARPS + Place().warp];
            __syncwarp();
            if (elect_one()) kept = piece;
            load_queries(p, piece, s, number);
            sync();
            group.attend(kept, s.queries, s.row_scales);
            sync();
            store_results(p, Piece(kept), s, number);
        }
    } while (s.schedule.next_window(p));
}

DEVICE void load(const Params &p, Shared &s) {
    Loader loader(p, s.landings);
    do {
        Piece piece;
        for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
            loader.load(piece);
    } while (s.schedule.next_window<false>(p));
    wait_for_async_copies();
}

__global__ void __maxnreg__(LAUNCH_REGISTERS) mla_mxfp4(const __grid_constant__ Params p) {
    only_if<HAS_WGMMA>();
    extern __shared__ Slab memory[];
    Shared &s = *reinterpret_cast<Shared *>(memory);
    const int group = open_in_groups(p, s);
    if (group == GROUPS) {
        shrink_registers<LOAD_REGISTERS>();
        load(p, s);
    } else {
        grow_registers<COMPUTE_REGISTERS>();
        compute(p, s, group);
    }
}

} // namespace
} // namespace mxfp4

AttentionKernel mxfp4_kernel() {
    using namespace mxfp4;
    return {mla_mxfp4, THREADS, sizeof(Shared), ROWS, TILE_SHIFT};
}

} // namespace mla
