// The wide kernel's loader. Warp w fills step w of every tile, with one bulk copy for each cache
// row, as soon as the accumulators have read what was there. Lanes l and l + 16 serve one token.
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_LOAD_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_LOAD_CUH

#include "kernels/cuda/mla/wide/shared.cuh"

namespace mla::wide {

// One lane's half of a token's e8m0 scales.
class Mxfp4Scales {
  public:
    DEVICE void fetch(const Params &p, CacheRow row, int half) {
        const auto *bytes = reinterpret_cast<const uint8_t *>(row.in(p.cache.scale)) + COUNT * half;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            words[i / 4] |= (row.exists() ? uint32_t{bytes[i]} : 0) << i % 4 * 8;
    }

    DEVICE void store(TileScales<Mxfp4> &scales, int token, int half) const {
        int value_top = LEAST_TOKEN_EXPONENT + OFFSET, key_top = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (COUNT * half + i < Mxfp4::VALUE_SCALES) value_top = max(value_top, code(i));
            key_top = max(key_top, code(i));
        }
        value_top = max(value_top, __shfl_xor_sync(ALL_LANES, value_top, STEP));
        key_top = max(value_top, max(key_top, __shfl_xor_sync(ALL_LANES, key_top, STEP)));
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int block = COUNT * half + i;
            scales.key_factor[token][block] = factor(code(i), key_top);
            if (block < Mxfp4::VALUE_SCALES)
                scales.value_factor[block][scales.position(token)] = factor(code(i), value_top);
        }
        if (half == 0)
            scales.power[token] = {power_of_two(key_top - OFFSET),
                                   power_of_two(value_top - OFFSET)};
    }

  private:
    // The largest scale becomes 2^15, so blocks down to 2^-32 of it stay exact.
    static constexpr int COUNT = MLA_MXFP4_SCALES / 2, TOP_FACTOR = 15;
    static constexpr int OFFSET = 127 + TOP_FACTOR + Mxfp4::WIDENED_EXPONENT;
    uint32_t words[divide_up(COUNT, 4)] = {};

    DEVICE int code(int i) const { return __byte_perm(words[i / 4], 0, 0x4440 + i % 4); }
    DEVICE static __half factor(int code, int top) {
        return __float2half(code == 0xff ? NAN : power_of_two(max(code - top + TOP_FACTOR, -127)));
    }
};

template <class S> class Loader {
  public:
    DEVICE Loader(const Params &p, S &s) : p(p), s(s) {}

    DEVICE void run() {
        do {
            Piece piece;
            for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
                load_piece(piece);
        } while (s.schedule.template next_window<false>(p));
    }

  private:
    static constexpr int ROW_BYTES = S::Format::ROW_BYTES;
    static constexpr bool MXFP4 = S::Format::ID == KV_MXFP4;
    const Params &p;
    S &s;
    Ring<S::STAGES> ring;

    DEVICE static int token_of(const Place &at) { return at.warp * STEP + at.lane % STEP; }

    DEVICE void load_piece(const Piece &piece) {
        int entry = piece.fetch(p, token_of(Place()));
        prefetch_queries(piece);
#pragma unroll 1
        for (uint32_t first = 0; first < piece.count; first += TILE) {
            const Place at;
            const CacheRow row = piece.locate(p, first + token_of(at), entry);
            entry = piece.fetch(p, first + TILE + token_of(at));
            load_step(at, row);
        }
    }

    DEVICE void prefetch_queries(const Piece &piece) {
        const int row = Place().thread;
        if (row >= piece.rows) return;
        const int bytes = p.q.dtype == DCD_E4M3 ? MLA_KEY : 2 * MLA_KEY;
        const char *query = query_at(p, piece.first_row + row);
#pragma unroll 1
        for (int at = 0; at < bytes; at += 128) prefetch_l2(query + at);
    }

    DEVICE void load_step(const Place &at, CacheRow row) {
        const char *source = row.in(p.cache.kv);
        const uint32_t present = __ballot_sync(ALL_LANES, row.exists()) & 0xffff;
        const int token = token_of(at), half = at.lane / STEP;
        Mxfp4Scales scales;
        if constexpr (MXFP4) scales.fetch(p, row, half);
        s.step_free[ring.slot][at.warp].wait(ring.parity ^ 1);
        if (present != 0xffff) zero_rows(~present & 0xffff);
        if constexpr (MXFP4) scales.store(s.scales[ring.slot], token, half);
        __syncwarp();
        Mbarrier &full = s.tile_full[ring.slot];
        if (at.lane == 0) {
            s.present[ring.slot][at.warp] = present;
            full.arrive_expecting(__popc(present) * ROW_BYTES);
        }
        if (half == 0 && row.exists())
            bulk_copy(s.tiles[ring.slot] + S::row_offset(token), source, ROW_BYTES, full,
                      p.split.members == 1 ? evict_first_policy() : evict_normal_policy());
        __syncwarp();
        ring.advance();
    }

    // A weight of zero is not enough for a token without a row: what was there may be NaN.
    DEVICE void zero_rows(uint32_t rows) {
        const auto [thread, warp, lane, g, t] = Place();
#pragma unroll 1
        for (; rows; rows &= rows - 1) {
            char *row = s.tiles[ring.slot] + S::row_offset(warp * STEP + __ffs(rows) - 1);
#pragma unroll
            for (int at = 0; at < ROW_BYTES / 16; at += WARP_SIZE)
                if (at + lane < ROW_BYTES / 16) reinterpret_cast<uint4 *>(row)[at + lane] = {};
        }
        fence_async_proxy();
    }
};

} // namespace mla::wide

#endif
