// The wide kernel's scorer: a tile's keys times the queries, then the softmax.
//
// Lane 4 g + t of warp w holds tokens 16 w + g and 16 w + g + 8, and of each eight query rows the
// rows 2 t and 2 t + 1. A tile in which no reference moves (see weights.cuh) costs one vote and no
// shuffle.
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_SCORE_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_SCORE_CUH

#include "kernels/cuda/mla/query.cuh"
#include "kernels/cuda/mla/scores.cuh"
#include "kernels/cuda/mla/wide/shared.cuh"

namespace mla::wide {

template <class S> class Scorer {
  public:
    DEVICE Scorer(const Params &p, S &s) : p(p), s(s) {}

    DEVICE void run() {
        do {
            Piece piece;
            for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
                score_piece(piece);
            wait_for_message_slot();
            send(Kind::END_OF_WINDOW);
        } while (s.schedule.next_window(p));
    }

  private:
    using Format = typename S::Format;
    static constexpr int ROWS = S::ROWS, MY_ROWS = ROWS / 4, BARRIER = 1;

    const Params &p;
    S &s;
    Ring<S::STAGES> tiles;
    Ring<MESSAGES> messages;
    float scores[2 * MY_ROWS], sums[MY_ROWS];
    float2 power[2]; // of each token's key and value; see TileScales

    Place at; // made anew for each piece, so that the queries have its registers

    DEVICE int token(int h) const { return STEP * at.warp + 8 * h + at.g; }
    DEVICE int row(int i) const { return i / 2 * 8 + 2 * at.t + i % 2; }
    DEVICE float &score(int h, int i) { return scores[i / 2 * 4 + 2 * h + i % 2]; }
    DEVICE float value_exponent(int h) const { return S::SCALED ? exponent_of(power[h].y) : 0; }
    DEVICE float cache_scale() const { return scalar_or_one(p.cache.scale, Format::ID == KV_FP8); }
    DEVICE void sync() const { named_barrier_sync(BARRIER, GROUP_THREADS); }

    DEVICE void score_piece(const Piece &piece) {
        if (Place().thread == 0) s.piece = piece;
        load_queries(piece);
        at = Place();
#pragma unroll
        for (float &sum : sums) sum = 0;
#pragma unroll 1
        for (int left = piece.count; left > 0; left -= TILE, tiles.advance()) {
            s.tile_full[tiles.slot].wait(tiles.parity);
            multiply_keys();
            // The last tile's weights go only now. The tensor cores then work on its values
            // during this softmax, when they would otherwise rest.
            if (left != s.piece.count) send();
            to_levels();
            if (left < TILE + ROWS) hide_later_tokens(left);
            write_weights();
        }
        send();
        end_piece();
    }

    // ---- Messages ----

    DEVICE void wait_for_message_slot() { s.mail.wait_until_empty(messages); }

    DEVICE void label(Kind kind) {
        if (Place().thread == 0) s.kinds[messages.slot] = kind;
    }
    DEVICE void send(Kind kind) {
        label(kind);
        send();
    }
    DEVICE void send() {
        arrive_as_warp(s.mail.full_at(messages));
        messages.advance();
    }

    // ---- Scores ----

    DEVICE void load_queries(const Piece &piece) {
        const auto [thread, warp, lane, g, t] = Place();
        const float scale =
            p.sm_scale * LOG2_E * cache_scale() * scalar_or_one(p.q_scale, p.q.dtype == DCD_E4M3);
#pragma unroll 1
        for (int block = warp; block < ROWS / 8; block += GROUP_WARPS) {
            // Spare rows repeat the last one, and their results are dropped.
            const int row = 8 * block + g;
            const int source = min(row, piece.rows - 1);
            const char *query = query_at(p, piece.first_row + source);
            const QueryPart<Format> part(p, query, t);
            part.store(s.queries, block, lane);
            if (t != 0) continue;
            s.rows[row] = {scale * part.scale(), -FLT_MAX};
            s.hidden[row] = piece.count - piece.visible(p, source);
        }
        fence_async_proxy();
        sync();
    }

    // Splits each of an fp8_ds token's scales as TileScales says. The dot product so far is kept in
    // units of the current group's scale, and `ratios` take it from each group to the next.
    DEVICE void read_group_scales(uint32_t cache_row, int h, float (&ratios)[4]) {
        const uint4 bits = load_shared_16(cache_row + Fp8Ds::SCALES_AT);
        const float scales[4] = {__uint_as_float(bits.x), __uint_as_float(bits.y),
                                 __uint_as_float(bits.z), __uint_as_float(bits.w)};
        float top = 0, mine = 0, units[4];
#pragma unroll
        for (float scale : scales) top = fmaxf(top, fabsf(scale));
        // The largest factor is below 2^7, so that it takes 448 to no more than f16 holds.
        const int exponent = max((__float_as_int(top) >> 23) - 127 - 6, LEAST_TOKEN_EXPONENT);
        power[h] = {1, power_of_two(exponent)};
#pragma unroll
        for (int group = 0; group < 4; group++) {
            const float factor = scales[group] * power_of_two(-exponent);
            if (group == at.t) mine = factor;
            units[group] = fabsf(factor) < 0x1p-40f ? 0x1p-40f : factor;
        }
#pragma unroll
        for (int group = 0; group < 3; group++)
            ratios[group] = __fdividef(units[group], units[group + 1]);
        ratios[3] = units[3] * power[h].y;
        auto &tile = s.scales[tiles.slot];
        tile.value_factor[at.t][tile.position(token(h))] = __float2half(mine);
    }

    // While one chunk's wgmma run, the next chunk is widened and the one after it loaded.
    DEVICE void multiply_keys() {
        const uint32_t first = shared_address(s.tiles[tiles.slot]) + S::row_offset(token(0));
        const uint32_t cache_rows[2] = {first, first + S::row_offset(8)};
        const uint64_t queries = describe(s.queries);
        decltype(Format::load_keys(0, 0, 0)) raw[2];
        float ratios[2][4];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            raw[h] = Format::load_keys(cache_rows[h], 0, at.t);
            if constexpr (Format::ID == KV_FP8_DS) read_group_scales(cache_rows[h], h, ratios[h]);
            if constexpr (Format::ID == KV_MXFP4) power[h] = s.scales[tiles.slot].power[token(h)];
        }
#pragma unroll
        for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
            uint32_t keys[4][4];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                Pairs pairs = Format::widen_keys(raw[h], chunk);
                if constexpr (Format::ID == KV_MXFP4) {
                    const __half *factors = s.scales[tiles.slot].key_factor[token(h)];
                    const __half2 factor = __half2half2(factors[2 * chunk + at.t / 2]);
#pragma unroll
                    for (uint32_t &pair : pairs.pair) multiply(pair, factor);
                }
#pragma unroll
                for (int i = 0; i < 8; i++) keys[i / 2][i % 2 * 2 + h] = pairs.pair[i];
                if (chunk + 1 < KEY_CHUNKS)
                    raw[h] = Format::load_keys(cache_rows[h], chunk + 1, at.t);
            }
            if (Format::ID == KV_FP8_DS && chunk > 0 && chunk % 2 == 0) {
                wgmma_wait<0>();
                pin(scores);
#pragma unroll
                for (int i = 0; i < 2 * MY_ROWS; i++) scores[i] *= ratios[i / 2 % 2][chunk / 2 - 1];
                pin(scores);
            }
            multiply_chunk(keys, queries, chunk);
            wgmma_wait<1>();
        }
        wgmma_wait<0>();
        pin(scores);
    }

    DEVICE void multiply_chunk(uint32_t (&keys)[4][4], uint64_t queries, int chunk) {
#pragma unroll
        for (auto &fragment : keys) pin(fragment);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint64_t b = advance<ROWS>(queries, 4 * chunk + i);
            if (Format::ID == KV_FP8_DS && chunk == VALUE_CHUNKS)
                wgmma<__nv_bfloat16, Lines::ALONG_K>(scores, keys[i], b);
            else
                wgmma<__half, Lines::ALONG_K>(scores, keys[i], b, chunk + i > 0);
        }
        wgmma_commit();
    }

    // ---- Softmax ----

    // -inf for a token without a row, whatever its query holds.
    DEVICE void to_levels() {
        if constexpr (Format::ID == KV_MXFP4)
            for_each_score([&](float &x, int h, int) { x *= power[h].x; });
        for_each_score([&](float &x, int, int r) { x *= s.rows[r].scale; });
        if (p.shape.capped) for_each_score([&](float &x, int, int) { x = cap_score(p, x); });
        if constexpr (S::SCALED)
            for_each_score([&](float &x, int h, int) { x += value_exponent(h); });
        const uint32_t present = s.present[tiles.slot][at.warp];
        if (present == 0xffff) return;
        for_each_score([&](float &x, int h, int) {
            if (!(present >> (8 * h + at.g) & 1)) x = -INFINITY;
        });
    }

    DEVICE void hide_later_tokens(int left) {
        for_each_score([&](float &x, int h, int r) {
            if (left - token(h) <= s.hidden[r]) x = -INFINITY;
        });
    }

    template <class Visit> DEVICE void for_each_score(Visit visit) {
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            visit(score(0, i), 0, row(i));
            visit(score(1, i), 1, row(i));
        }
    }

    DEVICE void write_weights() {
        float references[MY_ROWS], tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            references[i] = s.rows[row(i)].reference;
#pragma unroll
            for (int h = 0; h < 2; h++) tops[h] = fmaxf(tops[h], score(h, i) - references[i]);
        }
        const bool outgrown = any_in_group(BARRIER, fmaxf(tops[0], tops[1]) > EXPONENT_LIMIT);
        if (outgrown) move_references(references);

        uint32_t weights[MY_ROWS];
#pragma unroll
        for (int i = 0; i < MY_ROWS; i += 2) {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float low = weight_of(score(h, i), references[i], value_exponent(h));
                const float high = weight_of(score(h, i + 1), references[i + 1], value_exponent(h));
                const float factor = S::SCALED ? power[h].y : 1;
                sums[i] += low * SUM_UNIT;
                sums[i + 1] += high * SUM_UNIT;
                weights[i + h] = pack_pair<__half>(low * factor, high * factor);
            }
        }
        const auto [thread, warp, lane, g, t] = Place();
        wait_for_message_slot();
        // Token 4 u + t of each eight takes line 2 t + u, where lane t of an accumulator has it.
        Block *blocks = s.messages[messages.slot].weights[2 * warp + lane / 8 % 2] + lane / 16;
#pragma unroll
        for (int i = 0; i < MY_ROWS; i += 4)
            store_matrices(&blocks[i / 2].line[2 * t + g % 2],
                           {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]});
        fence_async_proxy();
        label(outgrown ? Kind::RESCALE_THEN_WEIGHTS : Kind::WEIGHTS);
    }

    // Combines each row's values over all tokens. Thread r gets row r's result.
    template <class Combine> DEVICE float reduce_rows(float (&values)[MY_ROWS], Combine combine) {
        const auto [thread, warp, lane, g, t] = Place();
        // Each exchange halves the rows that a lane is left with.
        int first = 0;
#pragma unroll
        for (int round = 0; round < 3; round++) {
            const int distance = 16 >> round, left = MY_ROWS / 2 >> round;
            const bool upper = lane & distance;
            first += upper ? left : 0;
#pragma unroll
            for (int i = 0; i < MY_ROWS / 2; i++) {
                if (i >= left) continue;
                const float low = values[i], high = values[left + i];
                const float kept = upper ? high : low, given = upper ? low : high;
                values[i] = combine(kept, __shfl_xor_sync(ALL_LANES, given, distance));
            }
        }
        wait_for_message_slot();
        auto &by_warp = s.messages[messages.slot].end.by_warp;
#pragma unroll
        for (int i = 0; i < MY_ROWS / 8; i++)
            by_warp[warp][(first + i) / 2 * 8 + 2 * t + (first + i) % 2] = values[i];
        sync();
        const int r = thread % ROWS;
        return combine(combine(by_warp[0][r], by_warp[1][r]),
                       combine(by_warp[2][r], by_warp[3][r]));
    }

    DEVICE void move_references(float (&references)[MY_ROWS]) {
        float tops[MY_ROWS];
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) tops[i] = fmaxf(score(0, i), score(1, i));
        const float top = reduce_rows(tops, [](float a, float b) { return fmaxf(a, b); });
        float *rescale = s.rescale[messages.slot];
        if (Place().thread < ROWS) {
            float &reference = s.rows[Place().thread].reference;
            const float moved = fmaxf(reference, top - FRESH_EXPONENT);
            rescale[Place().thread] = fast_exp2(reference - moved);
            reference = moved;
        }
        sync();
#pragma unroll
        for (int i = 0; i < MY_ROWS; i++) {
            const float moved = s.rows[row(i)].reference;
            sums[i] = moved_sum(sums[i], references[i], moved);
            references[i] = moved;
        }
    }

    DEVICE void end_piece() {
        const float value_scale = cache_scale();
        const float sum = reduce_rows(sums, [](float a, float b) { return a + b; });
        auto &end = s.messages[messages.slot].end;
        const int row = Place().thread;
        if (row < ROWS)
            end.rows[row] = RowEnd::of(p, s.piece, row, sum == 0 ? 0 : value_scale * SUM_UNIT / sum,
                                       s.rows[row].reference + (__log2f(sum) + SUM_SHIFT));
        if (row == ROWS) end.whole = s.piece.whole;
        send(Kind::END_OF_PIECE);
        sync(); // before the next piece's references
    }
};

} // namespace mla::wide

#endif
