// The kernel that ends every attention call: it adds up the partials, and writes the results that
// no attention block owns (empty requests, offenders, tokens of no request).
//
// It has the attention kernel's grid and runs beside it where it can, so that by the time the
// partials exist only their loads are left to do. It writes nothing until then. A block has the
// same pieces as its twin (shares.cuh), and for piece i of a pass of n it merges the i-th n-th of
// that pass's results. A thread takes eight columns at a time from a few partials; where there are
// more, several threads share the columns. The order of the additions depends on nothing but the
// pass and the two kernels.
#include "kernels/gpu/attention/kernels.h"
#include "kernels/gpu/attention/results.cuh"
#include "kernels/gpu/attention/shares.cuh"

namespace attention {
namespace {

// ---- Zeros ----

DEVICE int block_count() { return gridDim.x * gridDim.y; }

// The calling warp is one of `warps` that write the queries from `first` to before `end`.
DEVICE void zero_queries(const Params &p, int first, int end, int warp = 0, int warps = 1) {
    const int lane = this_thread() % WARP_SIZE, heads = p.shape.kv_heads * p.shape.heads;
#pragma unroll 1
    for (int number = warp; number < (end - first) * heads; number += warps) {
        const QueryRow row = {first + number / heads, number % heads};
        auto *chunks = reinterpret_cast<uint4 *>(out_row(p, row));
        wait_for_previous_grid();
#pragma unroll 1
        for (int i = lane; i < p.shape.value_columns / 8; i += WARP_SIZE) chunks[i] = {};
        if (lane == 0) store_lse(p, row, -INFINITY);
    }
}

DEVICE void report(const Params &p, uint64_t fault) {
    wait_for_previous_grid();
    *p.fault = fault;
}

// Everything that is known from the requests' bounds alone. A few warps of each block share it,
// while its first plans.
constexpr int ZEROING_WARPS = 3;
DEVICE void zero_idle_queries(const Params &p, bool bad_call) {
    const int own = static_cast<int>(this_thread() / WARP_SIZE) - 1;
    if (own < 0 || own >= ZEROING_WARPS) return;
    const int warp = own * block_count() + block_number(), warps = ZEROING_WARPS * block_count();
    const int tokens = p.shape.tokens;
    int owned_begin = 0, owned_end = bad_call ? 0 : tokens;
    if (p.shape.ragged && !bad_call) {
        const int first = read_once(entries_of(p.qo_indptr));
        if (first < 0 || first > tokens) report(p, FAULT_WORD(p.number.qo_indptr, 0, first));
        owned_begin = min(max(first, 0), tokens);
        owned_end = min(max(read_once(entries_of(p.qo_indptr) + p.shape.batch), 0), tokens);
    }
    zero_queries(p, 0, owned_begin, warp, warps);
    zero_queries(p, owned_end, tokens, warp, warps);
#pragma unroll 1
    for (int request = warp; request < p.shape.batch; request += warps) {
        const CheckedRequest r = read_request(p, request);
        if (r.fault)
            report(p, r.fault);
        else if (bad_call && r.falls) // the fall that let others reuse entries may have no queries
            report(p, FAULT_WORD(p.number.kv_indptr, request + 1,
                                 read_once(entries_of(p.kv_indptr) + request + 1)));
        if (r.length == 0) zero_queries(p, r.first_query, r.first_query + r.queries);
    }
}

// The last block to get here overwrites the results of marked requests, and clears the marks.
DEVICE void zero_offenders(const Params &p) {
    __threadfence();
    __syncthreads();
    const uint32_t others = block_count() - 1;
    const bool last =
        this_thread() == 0 && atomicInc(&p.offenders->merged_blocks, others) == others;
    if (!__syncthreads_or(last)) return;
    __threadfence();
#pragma unroll 1
    for (int request = this_thread() / WARP_SIZE; request < p.shape.batch;
         request += blockDim.x / WARP_SIZE) {
        if (!any_lane(p.offends[request] == OFFENDS)) continue;
        const CheckedRequest r = read_request(p, request);
        zero_queries(p, r.first_query, r.first_query + r.queries);
        p.offends[request] = 0;
    }
    p.offenders->any = 0;
}

// ---- Merging ----

// Finding the shares first leaves nothing between their merges.
struct Shares {
    static constexpr int MOST = 32;
    Share of[MOST];
    int count;

    template <int WINDOW>
    DEVICE void collect(const Params &p, Cursor<WINDOW> &cursor, uint32_t total) {
        Piece piece;
        for (count = 0; count < MOST && cursor.next(p, piece);)
            if (!piece.whole) of[count++] = share_of(p, piece, total);
    }
};

// The attention kernel, which a thread awaits as late as it can.
struct Twin {
    bool ended = false;
    uint64_t mark = 0;

    DEVICE void await(const Params &p) {
        if (ended) return;
        wait_for_previous_grid();
        mark = __ldcg(&p.offenders->any);
        ended = true;
    }
};

// Eight columns of some partials, each weighted by 2^(its log2_sum - top), and the weights' sum.
struct alignas(8) Total {
    float top = LOWEST_SCORE, sum = 0, columns[8] = {};
};

// If all 32 lanes had other partials, each would fetch half a sector by itself. So where many
// threads share a chunk they are spread over four warps, which meet in shared memory.
constexpr int MEETING_SHIFT = 2, MEETING_LANES = 8;

// All threads call this. The first `lanes` of the first of those warps get the whole.
DEVICE void meet([[maybe_unused]] Total &total, [[maybe_unused]] int lanes) {
#ifndef DECODED_HIP_LANGUAGE // whose waves never meet
    extern __shared__ __align__(16) char memory[];
    constexpr int WARPS = 1 << MEETING_SHIFT;
    using Guests = Total[WARPS - 1][MEETING_LANES];
    static_assert(sizeof(Guests) <= WARPS * WARP_SIZE * MEETING_BYTES);
    const int warp = this_thread() / WARP_SIZE, lane = this_thread() % WARP_SIZE;
    Guests &guests = reinterpret_cast<Guests *>(memory)[warp / WARPS];
    const bool host = warp % WARPS == 0;
    if (!host && lane < lanes) guests[warp % WARPS - 1][lane] = total;
    __syncthreads();
    if (!host || lane >= lanes) return;
    float top = total.top;
#pragma unroll
    for (const auto &of_warp : guests) top = fmaxf(top, of_warp[lane].top);
    const float own = fast_exp2(total.top - top);
    total.top = top;
    total.sum *= own;
#pragma unroll
    for (float &x : total.columns) x *= own;
#pragma unroll
    for (const auto &of_warp : guests) {
        const float weight = fast_exp2(of_warp[lane].top - top);
        total.sum += weight * of_warp[lane].sum;
#pragma unroll
        for (int c = 0; c < 8; c++) total.columns[c] += weight * of_warp[lane].columns[c];
    }
#endif
}

// Eight columns of up to DEPTH partials.
template <int COLUMNS, int DEPTH> struct Terms {
    using Row = Partial<COLUMNS>;
    static constexpr int CHUNKS = COLUMNS / 8;
    static constexpr bool GQA = COLUMNS != MLA_VALUE; // which may have gates, and has no lse

    const char *leader, *others; // the columns in the first partial, and in partial i less i steps
    int to_group, count;
    uint4 *out;
    float *lse;
    const char *gate;
    uint4 gates = {};
    uint4 values[DEPTH];
    float2 groups[DEPTH];

    // Works out the addresses for pieces `first` and up. The lane with piece 0 stores the result.
    DEVICE void aim(const Params &p, const Share &share, int chunk, int first) {
        const uint32_t row = uint32_t(chunk) / CHUNKS, column = uint32_t(chunk) % CHUNKS * 8;
        const auto columns_of = [&](uint32_t partial) {
            return reinterpret_cast<const char *>(
                &partial_at<COLUMNS>(p, partial + row)->value[column]);
        };
        others = columns_of(share.start + first * share.step);
        leader = first == 0 ? columns_of(share.first) : others;
        to_group = offsetof(Row, group) + column / PARTIAL_GROUP * sizeof(PartialGroup) -
                   column * sizeof(uint16_t);
        count = chunk < share.end ? share.pieces - first : 0;
        const QueryRow target = query_row(p, share.first_row + row);
        const bool stores = chunk < share.end && first == 0;
        out = stores ? reinterpret_cast<uint4 *>(out_row(p, target)) + column / 8 : nullptr;
        lse = !GQA && stores && column == 0 ? lse_of(p, target) : nullptr;
        gate = GQA && stores && is_gated(p) ? gates_at(p, target, column) : nullptr;
        pin(leader);
        pin(others);
        pin(out);
        if (GQA) pin(gate);
        if (!GQA) pin(lse);
    }

    DEVICE void load(const Share &share) {
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            const char *columns = i == 0 ? leader : others + i * share.step * sizeof(Row);
            values[i] = {};
            groups[i] = {-INFINITY, 0};
            if (i >= count) continue;
            groups[i] = __ldcg(reinterpret_cast<const float2 *>(columns + to_group));
            values[i] = __ldcg(reinterpret_cast<const uint4 *>(columns));
        }
        if (GQA && gate) gates = load_once<uint4>(gate);
    }

    // Adds up the terms of the lanes that are a multiple of `apart` apart.
    DEVICE Total add(int apart) const {
        Total total;
        auto &[top, sum, merged] = total;
#pragma unroll
        for (int i = 0; i < DEPTH; i++) top = fmaxf(top, groups[i].x);
#pragma unroll 1
        for (int d = apart; d < WARP_SIZE; d *= 2) top = fmaxf(top, lane_xor(top, d));
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            const float weight = fast_exp2(groups[i].x - top), factor = weight * groups[i].y;
            const uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
            sum += weight;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                const float2 pair = unpack_pair<__half>(pairs[k]);
                merged[2 * k] += factor * pair.x;
                merged[2 * k + 1] += factor * pair.y;
            }
        }
#pragma unroll 1
        for (int d = apart; d < WARP_SIZE; d *= 2) {
            sum += lane_xor(sum, d);
#pragma unroll
            for (float &x : merged) x += lane_xor(x, d);
        }
        return total;
    }

    DEVICE void store(const Params &p, Total &total) const {
        auto &[top, sum, merged] = total;
        const float factor = sum == 0 ? 0 : fast_reciprocal(sum);
        if (GQA && gate) apply_gates(gates, merged);
        if (out)
            *out = out_is_f16(p) ? pack_eight<__half>(merged, factor)
                                 : pack_eight<__nv_bfloat16>(merged, factor);
        if (lse) *lse = (top + __log2f(sum)) * LN_2;
    }
};

// 1 << this many threads share a chunk, if each takes `depth` partials.
DEVICE int sharing_shift(const Share &share, int depth) {
    return 32 - __clz((share.pieces - 1) / depth);
}

// A thread takes WIDTH chunks at a time, each from DEPTH partials.
template <int COLUMNS, bool MEETS, int WIDTH, int DEPTH>
DEVICE void merge_share(const Params &p, const Share &share, Twin &twin) {
    const int shift = WIDTH > 1 ? 0 : sharing_shift(share, DEPTH);
    const bool meets = MEETS && (WARP_SIZE << MEETING_SHIFT >> shift) <= MEETING_LANES;
    const int warp_shift = meets ? MEETING_SHIFT : 0, lane_shift = shift - warp_shift;
    // Neighbouring lanes read neighbouring chunks; lanes that share one lie `apart`.
    const int apart = WARP_SIZE >> lane_shift, stride = blockDim.x >> shift;
    const int sharer =
        ((this_thread() & ((WARP_SIZE << warp_shift) - 1)) << lane_shift) / WARP_SIZE;
    const int own =
        (this_thread() / WARP_SIZE >> warp_shift) * apart + (this_thread() & (apart - 1));
    // Warps that meet all stay in the loop.
#pragma unroll 1
    for (int first = share.begin + own; any_lane(first - (meets ? own : 0) < share.end);
         first += WIDTH * stride) {
        Terms<COLUMNS, DEPTH> terms[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; i++) terms[i].aim(p, share, first + i * stride, sharer * DEPTH);
        twin.await(p);
#pragma unroll
        for (Terms<COLUMNS, DEPTH> &chunk : terms) chunk.load(share);
#pragma unroll
        for (Terms<COLUMNS, DEPTH> &chunk : terms) {
            Total total = chunk.add(apart);
            if (meets) meet(total, apart);
            chunk.store(p, total);
        }
        if (meets) __syncthreads();
    }
}

// Fewer terms to a thread end sooner, unless the share then needs a second trip to the L2.
template <int COLUMNS, bool MEETS>
DEVICE void merge(const Params &p, const Share &share, Twin &twin) {
    const bool fits = uint32_t(share.end - share.begin) << sharing_shift(share, 4) <= blockDim.x;
    const bool one_trip =
        COLUMNS < MLA_VALUE || p.split.block_rows <= 8 || (__popc(share.pieces) == 1 && fits);
    if (share.pieces <= 2)
        merge_share<COLUMNS, MEETS, 2, 2>(p, share, twin);
    else if (share.pieces <= 4 || (one_trip && share.pieces <= 4 * WARP_SIZE))
        merge_share<COLUMNS, MEETS, 1, 4>(p, share, twin);
    else
        merge_share<COLUMNS, MEETS, 1, MAX_PIECES / WARP_SIZE>(p, share, twin);
}

template <int COLUMNS, bool MEETS> DEVICE Twin plan_and_merge(const Params &p) {
    __shared__ Schedule<COLUMNS == MLA_VALUE ? MERGE_THREADS : FEW_MERGE_THREADS> schedule;
    __shared__ Shares shares;
    schedule.open(p);
    zero_idle_queries(p, schedule.bad_call);
    Twin twin;
    do {
        Cursor cursor(schedule);
        for (int count = Shares::MOST; count == Shares::MOST;) {
            if (this_thread() == 0) shares.collect(p, cursor, schedule.total);
            __syncthreads();
#pragma unroll 1
            for (int i = 0; i < shares.count; i++) merge<COLUMNS, MEETS>(p, shares.of[i], twin);
            count = shares.count;
            if (count == Shares::MOST) __syncthreads();
        }
    } while (schedule.next_window(p));
    return twin;
}

template <int COLUMNS, bool MEETS>
DEVICE Twin merge_handed(const Params &p, const Handover &handover) {
    __shared__ Handover own;
    if (this_thread() == 0) own = handover;
    __syncthreads();
    if (own.has_idle_queries) zero_idle_queries(p, own.bad_call);
    Twin twin;
#pragma unroll 1
    for (const Share &share : own.of)
        if (share.pieces > 0) merge<COLUMNS, MEETS>(p, share, twin);
    return twin;
}

// MLA has blocks of many query rows only where there is wgmma.
constexpr int thread_limit(int columns) {
#ifndef DECODED_HIP_LANGUAGE
    if (columns == MLA_VALUE && !HAS_WGMMA) return MERGE_THREADS;
#endif
    return most_merge_threads(columns);
}

template <int COLUMNS, bool MEETS = false>
__global__ void __launch_bounds__(thread_limit(COLUMNS), 1)
    attention_merge(const __grid_constant__ Params parameters) {
    const Params &p = hold_parameters(parameters);
    start_next_grid();
    const Handover *handover = own_handover(p);
    Twin twin =
        handover ? merge_handed<COLUMNS, MEETS>(p, *handover) : plan_and_merge<COLUMNS, MEETS>(p);
    twin.await(p);
    if (twin.mark == OFFENDS) zero_offenders(p);
}

} // namespace

Kernel merge_kernel(int columns, bool meets) {
    if (meets) return attention_merge<MLA_VALUE, can_meet(MLA_VALUE)>;
    return columns == 64    ? attention_merge<64>
           : columns == 128 ? attention_merge<128>
           : columns == 256 ? attention_merge<256>
                            : attention_merge<MLA_VALUE>;
}

} // namespace attention
