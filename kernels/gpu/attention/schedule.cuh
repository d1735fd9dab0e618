// Dealing out a call's work on the device, from the lengths of this very call.
//
// Every pass of every request costs its units of cache rows, and one unit more for reading its
// queries and writing its results. The passes are laid end to end and each team takes an equal run:
//
//     passes   |0 0 0 0 0 0 0 0 0 0 0 +|1 1 +|2 2 2 2 2 2 2 2 +|
//     teams    |       0       |       1       |       2       |
//
// A *piece* is what a team has of one pass. Each block works its pieces out for itself, in every
// call: there is no table to go stale. A block reads the requests into shared memory,
// a window of them at a time, so that its warps agree even if the client changes the tensors:
//
//     schedule.open(p);                           // all threads
//     do {
//         Piece piece;                            // any thread, at its own pace
//         for (Cursor cursor(schedule); cursor.next(p, piece);) ...
//     } while (schedule.next_window(p));          // all threads
//
// Requests that are empty or whose bounds are bad have no pieces; the merge kernel writes theirs.
#ifndef DECODED_KERNELS_GPU_ATTENTION_SCHEDULE_CUH
#define DECODED_KERNELS_GPU_ATTENTION_SCHEDULE_CUH

#include "kernels/gpu/attention/requests.cuh"

namespace attention {

constexpr int LANES = WARP_SIZE;
// With a piece limit, no piece but a pass's last is shorter than this many cache rows.
constexpr int SHORTEST_FIXED_PIECE = 256;

DEVICE int this_member() { return static_cast<int>(blockIdx.x); }
DEVICE int this_team() { return static_cast<int>(blockIdx.y); }
DEVICE int block_number() { return this_team() * gridDim.x + this_member(); }

// Of this block's KV head, within a cache row.
DEVICE int64_t kv_head_offset(const Params &p) {
    return p.split.member_heads > 0 ? this_member() * p.cache.kv.stride[2] : 0;
}

// The sum over this lane and those below it.
DEVICE uint32_t running_sum(uint32_t value, uint32_t lane) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        const uint32_t below = lane_below(value, distance);
        if (lane >= distance) value += below;
    }
    return value;
}

DEVICE uint32_t units_in(const Params &p, uint32_t cache_rows) {
    return (cache_rows + (1u << p.split.unit_shift) - 1) >> p.split.unit_shift;
}

DEVICE uint32_t passes_of(const Params &p, int queries) {
    return p.by_team_rows.divide(queries * p.split.query_rows + p.split.team_rows - 1);
}

DEVICE uint32_t cost_of(const Params &p, const Request &r) {
    return r.length == 0 ? 0 : passes_of(p, r.queries) * (units_in(p, r.length) + 1);
}

// Where a team's run begins. No run is empty, unless all after it are.
DEVICE uint32_t run_start(const Params &p, uint32_t total, uint32_t team) {
    const uint32_t each = p.by_teams.divide(total), rest = total - each * p.split.teams;
    return each == 0 ? min(team, total) : each * team + p.by_teams.divide(rest * team);
}

// The inverse of run_start. A float gives the quotient to within one, far sooner than a 64-bit
// division would.
DEVICE int team_holding(const Params &p, uint32_t total, uint32_t unit) {
    if (total < p.split.teams) return static_cast<int>(unit);
    const int64_t scaled = (unit + int64_t{1}) * p.split.teams - 1;
    const float near = __fdividef(float(unit) + 1, float(total)) * float(p.split.teams);
    const int team = static_cast<int>(near < 2.0f * p.split.teams ? near : 0);
    const int64_t rest = scaled - int64_t{team} * total;
    return team + (rest >= total) - (rest < 0);
}

// The units in each piece of a pass, where there is a piece limit.
DEVICE uint32_t fixed_piece_units(const Params &p, uint32_t units) {
    return max((units + p.split.piece_limit - 1) / p.split.piece_limit,
               units_in(p, SHORTEST_FIXED_PIECE));
}

// Where a block's first query row goes in p.partials. A balanced run has at most two pieces that
// are not whole: one that continues a pass and one that opens a pass.
DEVICE uint32_t balanced_partial(const Params &p, int team, bool opens_pass) {
    return ((2 * team + opens_pass) * p.split.members + this_member()) * p.split.block_rows;
}
DEVICE uint32_t fixed_partial(const Params &p, uint32_t piece_number, int call_row) {
    return piece_number * p.shape.tokens * p.shape.heads + call_row;
}

struct QueryRow {
    int query, head; // indices into q, out and lse
};

DEVICE QueryRow query_row(const Params &p, int call_row) {
    const int query = static_cast<int>(p.by_heads.divide(call_row));
    return {query, call_row - query * p.shape.heads + this_member() * p.split.member_heads};
}

DEVICE const char *query_at(const Params &p, int call_row) {
    const QueryRow row = query_row(p, call_row);
    return p.q.data + row.query * p.q.stride[0] + row.head * p.q.stride[1];
}

// No field is a bool: each byte of padding would be copied in a register of its own.
struct Piece {
    RowList list;
    int begin, count;    // positions in the list; count > 0
    int first_row, rows; // this block's query rows, as query * heads + head in the whole call
    int whole;           // 1 if it is its entire pass, so its results go straight to `out`
    uint32_t partial;    // otherwise row i goes to p.partials[partial + i]
    int length, last_query;
    uint32_t pass_start; // in units
    int masked;          // 1 if its queries see different numbers of rows

    // RowList's two steps, for the piece's cache row `at`. Past the last there is no row. A loader
    // that looks ahead may pass 2^31.
    DEVICE int fetch(const Params &p, uint32_t at) const {
        return at < uint32_t(count) ? list.fetch(p, begin + at) : 0;
    }
    DEVICE CacheRow locate(const Params &p, uint32_t at, int entry) const {
        return at < uint32_t(count) ? list.locate(p, begin + at, entry) : CacheRow{-1, 0};
    }

    DEVICE CacheRow peek(const Params &p, uint32_t at, int entry) const {
        return at < uint32_t(count) ? RowList::peek(p, begin + at, entry) : CacheRow{-1, 0};
    }

    // How many of this piece's cache rows its query row i sees. With the causal mask, the piece's
    // last row sees them all, or else the piece has one cache row, which nobody sees.
    DEVICE int visible(const Params &p, int i) const {
        if (!masked) return count;
        const int later_queries = last_query - query_row(p, first_row + i).query;
        return max(min(count, length - begin - later_queries), 0);
    }
};

// In shared memory. The block's first WINDOW threads read one request each.
template <int WINDOW> struct Schedule {
    static constexpr int WARPS = WINDOW / LANES;

    Request requests[WINDOW];
    uint32_t ends[WINDOW]; // the unit after each request's last
    uint32_t warp_cost[WARPS];
    int first_request; // of the window
    int first_slot;    // where the run enters the window
    uint32_t window_start, window_end, run_begin, run_end, total;
    bool bad_call; // every request offends
    unsigned long long named_pages;

    DEVICE static bool reads_bounds(const Params &p) {
        return static_cast<int>(this_thread()) < min(WINDOW, p.shape.batch);
    }
    DEVICE static Bounds own_bounds(const Params &p) {
        return reads_bounds(p) ? read_bounds(p, static_cast<int>(this_thread())) : Bounds{};
    }

    DEVICE void open(const Params &p) { open(p, own_bounds(p)); }

    // True if the schedule follows from the threads' `bounds` alone.
    DEVICE bool open(const Params &p, const Bounds &bounds) {
        const int slot = static_cast<int>(this_thread());
        bool doubtful = false;
        Request request = {};
        if (slot == 0) bad_call = false;
        if (reads_bounds(p)) {
            const CheckedRequest r = check_request(p, slot, bounds);
            request = r;
            doubtful = r.bad_queries || r.falls;
        }
        const int warps =
            min(WARPS, divide_up<uint32_t>(p.shape.batch, LANES)); // that have requests
        const bool places = slot < warps * LANES;
        uint32_t cost = 0, in_warp = 0;
        if (places) {
            cost = cost_of(p, request);
            in_warp = scan_warp(slot, cost);
        }
        // The usual batch fits one window and has sound bounds, and is read just once.
        const bool usual = !__syncthreads_or(doubtful) && p.shape.batch <= WINDOW;
        const uint32_t surveyed = usual ? 0 : survey(p);
        if (places) {
            const uint32_t in_window = cost_of_warps(warps), all = usual ? in_window : surveyed;
            const uint32_t begin = run_start(p, all, this_team());
            place(slot, request, cost, cost_of_warps(slot / LANES) + in_warp, 0, begin);
            if (slot == 0) {
                first_request = 0;
                window_start = 0;
                window_end = in_window;
                run_begin = begin;
                run_end = run_start(p, all, this_team() + 1);
                total = all;
            }
        }
        __syncthreads();
        return usual;
    }

    // Whether `open` would now find another request in that slot, or doubt it.
    DEVICE bool has_changed(const Params &p, int slot) const {
        const CheckedRequest now = read_request(p, slot);
        const Request &was = requests[slot];
        return now.bad_queries || now.falls ||
               ((now.first_query ^ was.first_query) | (now.queries ^ was.queries) |
                (now.first_entry ^ was.first_entry) | (now.length ^ was.length));
    }

    // False once the run is done. Warps beyond the window may pass READS = false for less code.
    template <bool READS = true> DEVICE bool next_window(const Params &p) {
        const int first = first_request + WINDOW, slot = static_cast<int>(this_thread());
        const uint32_t start = window_end;
        if (first >= p.shape.batch || start >= run_end) return false;
        const bool reads = READS && slot < WINDOW;
        Request request = {};
        uint32_t cost = 0, in_warp = 0;
        if (reads) {
            if (first + slot < p.shape.batch) request = read_request(p, first + slot);
            cost = cost_of(p, request);
            in_warp = scan_warp(slot, cost);
        }
        __syncthreads();
        if (reads) {
            place(slot, request, cost, start + cost_of_warps(slot / LANES) + in_warp, start,
                  run_begin);
            if (slot == 0) {
                first_request = first;
                window_start = start;
                window_end = start + cost_of_warps(WARPS);
            }
        }
        __syncthreads();
        return true;
    }

  private:
    DEVICE uint32_t scan_warp(uint32_t slot, uint32_t cost) {
        const uint32_t sum = running_sum(cost, slot % LANES);
        if (slot < WINDOW && slot % LANES == LANES - 1) warp_cost[slot / LANES] = sum;
        return sum;
    }

    DEVICE uint32_t cost_of_warps(int count) const {
        uint32_t sum = 0;
#pragma unroll 1
        for (int warp = 0; warp < count; warp++) sum += warp_cost[warp];
        return sum;
    }

    DEVICE void place(int slot, const Request &request, uint32_t cost, uint32_t end, uint32_t start,
                      uint32_t begin) {
        requests[slot] = request;
        ends[slot] = end;
        const uint32_t entry = max(start, begin);
        if (end - cost <= entry && entry < end) first_slot = slot;
    }

    // Checks what spans the batch and sets bad_call. Gives the cost of the call, 0 if it is bad.
    DEVICE uint32_t survey(const Params &p) {
        uint32_t &sum = ends[0];
        if (this_thread() == 0) {
            sum = 0;
            named_pages = 0;
        }
        __syncthreads();
        bool bad = false;
        uint32_t cost = 0;
        unsigned long long pages = 0;
#pragma unroll 1
        for (int i = this_thread(); i < p.shape.batch; i += blockDim.x) {
            const CheckedRequest r = read_request(p, i);
            bad |= r.bad_queries;
            cost += cost_of(p, r);
            pages += r.named_pages;
        }
        atomicAdd(&sum, cost);
        for (int distance = 1; distance < LANES; distance *= 2) pages += lane_xor(pages, distance);
        if (this_thread() % LANES == 0) atomicAdd(&named_pages, pages);
        bad = __syncthreads_or(bad) || named_pages > uint64_t{MLA_MAX_REUSE} * p.index_entries;
        cost = bad ? 0 : sum;
        if (this_thread() == 0) bad_call = bad;
        __syncthreads();
        return cost;
    }
};

// Walks this block's pieces within the schedule's current window.
template <int WINDOW> class Cursor {
  public:
    DEVICE explicit Cursor(const Schedule<WINDOW> &schedule)
        : s(schedule), slot(s.first_slot), at(max(s.run_begin, s.window_start)) {}

    // After the last, the piece has no rows.
    DEVICE bool next(const Params &p, Piece &piece) {
        while (at < min(s.run_end, s.window_end)) {
            while (s.ends[slot] <= at) slot++;
            if (cut(p, s.requests[slot], piece)) return true;
        }
        piece = {};
        return false;
    }

  protected:
    const Schedule<WINDOW> &s;
    int slot;
    uint32_t at;

  private:
    // Steps over the next stretch of one pass. False if this block has nothing to do there.
    DEVICE bool cut(const Params &p, const Request &r, Piece &piece) {
        const uint32_t units = units_in(p, r.length);
        uint32_t first = at - (s.ends[slot] - cost_of(p, r)), pass = 0;
        if (first > units) {
            pass = first / (units + 1);
            first -= pass * (units + 1);
        }
        piece.pass_start = at - first;
        uint32_t last = min(units, s.run_end - piece.pass_start), number = 0;
        if (p.split.piece_limit > 0) { // a piece belongs to the run in which it begins
            const uint32_t size = fixed_piece_units(p, units);
            number = (first + size - 1) / size;
            first = number * size;
            if (first < last) last = min(units, first + size);
        }
        at = piece.pass_start + last + (last == units);
        if (first >= last) return false;

        int query = r.first_query, rows = r.queries * p.shape.heads;
        if (p.shape.addressing == KV_TOPK) { // each query has its own list, and its own passes
            const uint32_t own = pass / passes_of(p, 1);
            query += static_cast<int>(own);
            pass -= own * passes_of(p, 1);
            rows = p.shape.heads;
        } else { // a prompt's early passes are shorter than they count, so they alternate with late
            pass = pass % 2 ? passes_of(p, r.queries) - 1 - pass / 2 : pass / 2;
        }
        const int skipped = pass * p.split.team_rows + this_member() * p.split.member_rows;
        piece.list = RowList::of(p, s.first_request + slot, r.first_entry, query);
        piece.begin = static_cast<int>(first << p.split.unit_shift);
        piece.count = min(last << p.split.unit_shift, uint32_t(r.length)) - piece.begin;
        piece.first_row = query * p.shape.heads + skipped;
        piece.rows = min(rows - skipped, p.split.block_rows);
        piece.whole = first == 0 && last == units;
        piece.partial = p.split.piece_limit > 0 ? fixed_partial(p, number, piece.first_row)
                                                : balanced_partial(p, this_team(), first == 0);
        piece.masked = p.shape.causal && p.shape.addressing != KV_TOPK && r.queries > 1;
        piece.length = r.length;
        piece.last_query = r.first_query + r.queries - 1;
        if (piece.rows <= 0) return false;
        if (piece.masked) piece.count = max(piece.visible(p, piece.rows - 1), 1);
        return true;
    }
};

} // namespace attention

#endif
