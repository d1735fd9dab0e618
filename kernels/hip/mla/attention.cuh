// The attention kernel. docs/hip.md says why it has this shape.
//
// A block has four waves, and ROW_TILES tiles of 16 query rows. Each wave owns a quarter of the
// columns (formats.cuh), for keys and values alike, and loads them straight into registers, a tile
// of cache rows ahead. A tile of cache rows takes three steps:
//
//   Scores    each wave multiplies its columns. The quarters' sums meet in LDS.
//   Softmax   lane (line, group) of every wave: query row `line`, tokens 4 group ... + 3 of each
//             strip of 16. That is where the scores arrive and where the next product wants them.
//   Values    the same lane sums, for query row `line`, the very columns that it loads.
#ifndef DECODED_KERNELS_HIP_MLA_ATTENTION_CUH
#define DECODED_KERNELS_HIP_MLA_ATTENTION_CUH

#include "kernels/gpu/attention/results.cuh"
#include "kernels/hip/mla/formats.cuh"

namespace mla {

constexpr int THREADS = WAVES * WARP_SIZE;

template <class Format_, int ROW_TILES_> struct Tiling {
    using Format = Format_;
    static constexpr int ROW_TILES = ROW_TILES_, STRIPS = ROW_TILES > 1 ? 2 : Format::STRIPS;
    static constexpr int TOKENS = STRIPS * LINES;
};

template <class T> struct Shared {
    f32x4 scores[WAVES][T::ROW_TILES][T::STRIPS][WARP_SIZE];
    Schedule<THREADS> schedule;
};

// A tile of cache rows as a lane loaded it. A row that does not exist is zeros, since a weight of 0
// would not hide a NaN.
template <class T> struct CacheTile {
    typename T::Format::Raw strips[T::STRIPS];
    uint32_t exists; // a bit for this lane's row in each strip
};

// Walks a piece's cache rows. Their indices are read a tile before the rows. Each wave reads and
// checks them for itself.
template <class T> class Loader {
  public:
    DEVICE Loader(const Params &params, const Piece &piece_) : p(params), piece(piece_) { fetch(); }

    DEVICE CacheTile<T> next() {
        CacheTile<T> tile = {};
        CacheRow rows[T::STRIPS];
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) rows[i] = piece.locate(p, own + LINES * i, entries[i]);
        own += T::TOKENS;
        fetch();
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) {
            if (rows[i].exists()) T::Format::load(p, rows[i], tile.strips[i]);
            tile.exists |= uint32_t{rows[i].exists()} << i;
        }
        return tile;
    }

  private:
    const Params p; // a copy, so that the fields in use stay in registers
    const Piece &piece;
    uint32_t own = this_line(); // this lane's first token of the next tile, within the piece
    int entries[T::STRIPS];

    DEVICE void fetch() {
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) entries[i] = piece.fetch(p, own + LINES * i);
    }
};

// One piece of work: some query rows over some cache rows.
template <class T> class Attention {
  public:
    DEVICE Attention(const Params &params, Shared<T> &shared, const Piece &piece_)
        : s(shared), p(params), piece(piece_) {
#pragma unroll
        for (int r = 0; r < T::ROW_TILES; r++) {
            const int row = min(own_row(r), piece.rows - 1); // the others repeat the last
            rows[r].query.load(query_at(p, piece.first_row + row), p.q.dtype);
            rows[r].visible = piece.visible(p, row) - 4 * this_group();
        }
    }

    DEVICE void add(const CacheTile<T> &tile, float score_factor) {
        Strip strips[T::STRIPS];
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) strips[i].open(tile.strips[i], tile.exists >> i & 1);
        score(strips);
        __syncthreads();
        f32x4 weights[T::ROW_TILES][T::STRIPS];
#pragma unroll
        for (int r = 0; r < T::ROW_TILES; r++) weigh(r, strips, score_factor, weights[r]);
        __syncthreads();
        accumulate(strips, weights);
    }

    DEVICE void store(float value_factor) const {
#pragma unroll
        for (int r = 0; r < T::ROW_TILES; r++) store_row(rows[r], own_row(r), value_factor);
    }

  private:
    using Format = typename T::Format;
    using Half = typename Format::Half;
    using Query = typename Format::Query;

    // Weights are 2^BOOST too large, which keeps small ones normal in f16 and cancels in the end.
    static constexpr int BOOST = IS_BF16<Half> ? 0 : 8;

    // Sixteen cache rows.
    struct Strip {
        typename Format::Slice slice;
        // Of tokens 4 group ... + 3:
        uint32_t present; // a bit each
        f32x4 scales;

        DEVICE void open(const typename Format::Raw &raw, bool exists) {
            slice = Format::open(raw);
            present = static_cast<uint32_t>(lanes_where(exists)) >> 4 * this_group();
            if constexpr (Format::ROW_SCALES) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    scales[i] = lane_read(Format::row_scale(raw), 4 * this_group() + i);
            }
        }
    };

    // What a lane keeps of one query row.
    struct Row {
        Query query = {};
        int visible; // tokens that it sees, from this lane's first of the tile
        float top = LOWEST_SCORE, sum = 0;
        f32x4 values[OCTETS][2] = {};
    };

    Shared<T> &s;
    const Params &p;
    const Piece &piece;
    Row rows[T::ROW_TILES];

    static DEVICE int own_row(int r) { return LINES * r + this_line(); }

    // An f16 call on a quantised cache needs more than bf16's eight bits, so its queries and
    // weights are each the sum of two operands. Wide tilings are not given such calls.
    DEVICE bool in_two_parts() const {
        return Query::HAS_REST && T::ROW_TILES == 1 && p.q.dtype == DCD_F16;
    }

    DEVICE void score(const Strip (&strips)[T::STRIPS]) {
#pragma unroll
        for (int r = 0; r < T::ROW_TILES; r++) {
#pragma unroll
            for (int i = 0; i < T::STRIPS; i++)
                s.scores[this_wave()][r][i][this_lane()] = dot(strips[i], rows[r].query.main);
        }
        if constexpr (Query::HAS_REST) {
            if (!in_two_parts()) return;
#pragma unroll
            for (int i = 0; i < T::STRIPS; i++)
                s.scores[this_wave()][0][i][this_lane()] += dot(strips[i], rows[0].query.rest);
        }
    }

    static DEVICE f32x4 dot(const Strip &strip, const typename Format::Slice &query) {
        f32x4 sums = strip.slice.dot_octets(query, f32x4{});
        if constexpr (Format::ROW_SCALES) sums *= strip.scales;
        return strip.slice.dot_tail(query, sums);
    }

    DEVICE void weigh(int r, const Strip (&strips)[T::STRIPS], float score_factor,
                      f32x4 (&x)[T::STRIPS]) {
        Row &row = rows[r];
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) {
            const auto part = [&](int wave) { return s.scores[wave][r][i][this_lane()]; };
            x[i] = ((part(0) + part(1)) + (part(2) + part(3))) * score_factor;
        }
        if (p.shape.capped) {
            const float inverse_cap = p.inverse_cap, cap = p.logit_cap * LOG2_E;
#pragma unroll
            for (int n = 0; n < 4 * T::STRIPS; n++)
                x[n / 4][n % 4] = fast_tanh(x[n / 4][n % 4] * inverse_cap) * cap;
        }
        float top = row.top;
#pragma unroll
        for (int n = 0; n < 4 * T::STRIPS; n++) {
            const int i = n / 4, j = n % 4;
            if (!(strips[i].present >> j & 1) || LINES * i + j >= row.visible) x[i][j] = -INFINITY;
            top = fmaxf(top, x[i][j]);
        }
        row.visible -= T::TOKENS;
        raise_top(row, over_groups(top));
#pragma unroll
        for (int n = 0; n < 4 * T::STRIPS; n++) {
            x[n / 4][n % 4] = fast_exp2(x[n / 4][n % 4] - row.top + BOOST);
            row.sum += x[n / 4][n % 4];
        }
    }

    static DEVICE float over_groups(float largest) {
        largest = fmaxf(largest, lane_xor(largest, LINES));
        return fmaxf(largest, lane_xor(largest, 2 * LINES));
    }

    // Once a piece is under way, most tiles raise no row's maximum.
    static DEVICE void raise_top(Row &row, float top) {
        if (!any_lane(top > row.top)) return;
        const float shrink = fast_exp2(row.top - top);
        row.top = top;
        row.sum *= shrink;
#pragma unroll
        for (int n = 0; n < 2 * OCTETS; n++) row.values[n / 2][n % 2] *= shrink;
    }

    // A row scale in a weight would lose up to 2^-8, so those are in two parts too.
    DEVICE void accumulate(const Strip (&strips)[T::STRIPS],
                           f32x4 (&weights)[T::ROW_TILES][T::STRIPS]) {
#pragma unroll
        for (int i = 0; i < T::STRIPS; i++) {
            uint2 values[2 * OCTETS];
#pragma unroll
            for (int n = 0; n < 2 * OCTETS; n++)
                values[n] = strips[i].slice.transposed(n / 2, n % 2);
#pragma unroll
            for (int r = 0; r < T::ROW_TILES; r++) {
                f32x4 w = weights[r][i];
                if constexpr (Format::ROW_SCALES) w *= strips[i].scales;
                add_values(rows[r], values,
                           {pack_pair<Half>(w[0], w[1]), pack_pair<Half>(w[2], w[3])});
                if (Format::ROW_SCALES || in_two_parts())
                    add_values(rows[r], values, {remainders(w[0], w[1]), remainders(w[2], w[3])});
            }
        }
    }

    static DEVICE void add_values(Row &row, const uint2 (&values)[2 * OCTETS], uint2 weights) {
#pragma unroll
        for (int n = 0; n < 2 * OCTETS; n++) {
            f32x4 &sums = row.values[n / 2][n % 2];
            sums = multiply_16<Half>(values[n], weights, sums);
        }
    }

    // A wave's columns are two of a partial's groups, which get the same bound.
    DEVICE void store_row(const Row &row, int number, float value_factor) const {
        float sum = row.sum + lane_xor(row.sum, LINES), bound = 0;
        sum += lane_xor(sum, 2 * LINES);
        Octet octets[OCTETS];
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
#pragma unroll
            for (int j = 0; j < 8; j++) octets[i].value[j] = row.values[i][j / 4][j % 4];
            bound = fmaxf(bound, octets[i].largest_magnitude());
        }
        bound = over_groups(bound);
        if (number >= piece.rows) return;
        const ResultRow<MLA_VALUE> result(p, piece, number, sum == 0 ? 0 : value_factor / sum,
                                          bound);
#pragma unroll
        for (int i = 0; i < OCTETS; i++) result.store(Format::column(i), octets[i].value);
        constexpr int OWN_GROUPS = WAVE_COLUMNS / PARTIAL_GROUP;
        if (this_group() < OWN_GROUPS)
            result.finish(p, piece, number, OWN_GROUPS * this_wave() + this_group(),
                          row.top + (fast_log2(sum) - BOOST));
    }
};

template <class T> __global__ void __launch_bounds__(THREADS) attend(const Params arguments) {
    using Format = typename T::Format;
    auto &s = *reinterpret_cast<Shared<T> *>(dynamic_lds());
    const Params &p = hold_parameters(arguments);
    const float value_factor =
        scalar_or_one(arguments.cache.scale, arguments.shape.format == KV_FP8) * Format::unit();
    const float score_factor = scalar_or_one(arguments.q_scale, arguments.q.dtype == DCD_E4M3) *
                               Format::Query::unit(arguments.q.dtype) * value_factor *
                               arguments.sm_scale * LOG2_E;
    s.schedule.open(arguments);
    do {
        Piece piece;
        for (Cursor cursor(s.schedule); cursor.next(p, piece);) {
            Loader<T> loader(p, piece);
            Attention<T> attention(p, s, piece);
            CacheTile<T> next = loader.next();
#pragma unroll 1
            for (int left = piece.count; left > 0; left -= T::TOKENS) {
                const CacheTile<T> tile = next;
                next = loader.next();
                attention.add(tile, score_factor);
            }
            attention.store(value_factor);
        }
    } while (s.schedule.next_window(p));
}

} // namespace mla

#endif
