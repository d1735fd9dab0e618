// The dense kernel's scorer: the queries times a tile's keys, then the softmax.
//
// Lane 4 g + t of warp w holds query rows 16 w + g and 16 w + g + 8, and of each eight tokens the
// tokens 2 t and 2 t + 1. The queries' front and tail stay in registers, which leaves shared memory
// to the cache.
#ifndef DECODED_KERNELS_CUDA_MLA_DENSE_SCORE_CUH
#define DECODED_KERNELS_CUDA_MLA_DENSE_SCORE_CUH

#include "kernels/cuda/attention/weights.cuh"
#include "kernels/cuda/mla/dense/shared.cuh"
#include "kernels/cuda/mla/scores.cuh"

namespace mla::dense {

template <class Half> class Scorer : Visitor {
  public:
    DEVICE Scorer(const Params &p, Shared &s) : Visitor(p, s) {}

    DEVICE void run() {
        do {
            for (; receive() == Kind::QUERIES; pass_on()) {
                begin_piece();
                for (pass_on(); receive() == Kind::TILE; pass_on()) {
                    multiply_keys();
                    to_logits();
                    write_weights();
                }
                end_piece();
            }
            pass_on();
        } while (s.schedule.next_window(p));
    }

  private:
    static constexpr int OWN_TOKENS = ROWS / 4, HALF_STEPS = HALF_SLABS * Slab::STEPS, BARRIER = 1;

    uint32_t query_front[HALF_STEPS][4], query_tail[Slab::STEPS][4];
    float scores[2 * OWN_TOKENS];
    float reference[2], sum[2];
    int visible[2]; // tokens, from this tile's first

    DEVICE float &score(int h, int i) { return scores[i / 2 * 4 + 2 * h + i % 2]; }
    DEVICE Kind receive() const {
        const Kind kind = Visitor::receive(barriers().loaded[FRONT]);
        if (kind != Kind::TILE) arrive_as_warp(barriers().multiplied);
        return kind;
    }
    DEVICE void pass_on() { Visitor::pass_on(barriers().scored); }
    DEVICE static void sync() { named_barrier_sync(BARRIER, GROUP_THREADS); }

    DEVICE void begin_piece() {
        const Place at;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            reference[h] = LOWEST_SCORE;
            sum[h] = 0;
            visible[h] = header().piece.visible(p, at.row(h));
        }
        if (at.lane == 0) s.pieces[at.warp] = header().piece;
        barriers().loaded[BACK].wait(ring.parity);
#pragma unroll
        for (int i = 0; i < HALF_STEPS; i++) {
            const int slab = i / Slab::STEPS, step = i % Slab::STEPS;
            *s.query_back[slab].fragment(at, step) = *half(BACK)[slab].fragment(at, step);
            load_matrices(query_front[i], shared_address(half(FRONT)[slab].fragment(at, step)));
            if (slab == 0)
                load_matrices(query_tail[i], shared_address(tail().keys.fragment(at, i)));
        }
        fence_async_proxy();
        sync();
    }

    // To wgmma the loader's copies are ordinary stores, hence the fences.
    DEVICE void multiply_keys() {
        const uint64_t front = half(FRONT)->describe(), last = tail().keys.describe();
        const auto offset = [](int i) { return Slab::offset(i / Slab::STEPS, 0, i % Slab::STEPS); };
#pragma unroll
        for (float &x : scores) x = 0;
        pin(scores);
        fence_async_proxy();
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < HALF_STEPS; i++)
            wgmma<Half, Lines::ALONG_K>(scores, query_front[i], front + offset(i));
#pragma unroll
        for (int i = 0; i < Slab::STEPS; i++)
            wgmma<Half, Lines::ALONG_K>(scores, query_tail[i], last + offset(i));
        wgmma_commit();
        barriers().loaded[BACK].wait(ring.parity);
        const uint64_t back = half(BACK)->describe(), query_back = s.query_back->describe();
        fence_async_proxy();
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < HALF_STEPS; i++)
            wgmma<Half, Lines::ALONG_K, Lines::ALONG_K>(scores, query_back + offset(i),
                                                        back + offset(i));
        wgmma_commit();
        arrive_as_warp(barriers().multiplied);
        wgmma_wait<0>();
        pin(scores);
    }

    // To base 2, and -inf for a token that has no row or is hidden.
    DEVICE void to_logits() {
#pragma unroll
        for (float &x : scores) x *= p.sm_scale * LOG2_E;
        if (p.shape.capped) {
#pragma unroll
            for (int i = 0; i < 2 * OWN_TOKENS; i++) scores[i] = cap_score(p, scores[i]);
        }
        const uint64_t present = *reinterpret_cast<const uint64_t *>(header().present);
        if (any_lane(~present || min(visible[0], visible[1]) < ROWS)) {
            hide(0, present);
            hide(1, present);
        }
        visible[0] -= ROWS;
        visible[1] -= ROWS;
    }

    DEVICE void hide(int h, uint64_t present) {
        if (visible[h] < ROWS) present &= (uint64_t{1} << max(visible[h], 0)) - 1;
        present >>= 2 * Place().t;
#pragma unroll
        for (int i = 0; i < OWN_TOKENS; i++)
            if (!(present >> (i / 2 * 8 + i % 2) & 1)) score(h, i) = -INFINITY;
    }

    DEVICE void write_weights() {
        const Place at;
        float largest[2], shrink[2] = {1, 1};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float tops[2] = {score(h, 0), score(h, 1)}; // two chains hide the latency
#pragma unroll
            for (int i = 2; i < OWN_TOKENS; i++) tops[i % 2] = fmaxf(tops[i % 2], score(h, i));
            largest[h] = fmaxf(tops[0], tops[1]);
        }
        const auto moves = [&](int h) {
            return moved_reference<Half>(reference[h], largest[h]) != reference[h];
        };
        // Past this barrier, every warp has read the keys' tail.
        if (any_in_group(BARRIER, moves(0) || moves(1))) {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const float old = reference[h];
                reference[h] = moved_reference<Half>(old, lane_max<4>(largest[h]));
                shrink[h] = fast_exp2(old - reference[h]);
                sum[h] *= shrink[h];
            }
        }
        header().shrink[at.row(0)] = shrink[0];
        header().shrink[at.row(1)] = shrink[1];
#pragma unroll
        for (int step = 0; step < Slab::STEPS; step++) {
            const auto weigh = [&](int h, int i) {
                const float low = fast_exp2(score(h, 4 * step + i) - reference[h]);
                const float high = fast_exp2(score(h, 4 * step + i + 1) - reference[h]);
                sum[h] += low + high;
                return pack_pair<Half>(low, high);
            };
            store_matrices(tail().weights.fragment(at, step),
                           {weigh(0, 0), weigh(1, 0), weigh(0, 2), weigh(1, 2)});
        }
        fence_async_proxy();
    }

    DEVICE void end_piece() {
        const Place at;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            sum[h] += lane_xor(sum[h], 1);
            sum[h] += lane_xor(sum[h], 2);
        }
        const Piece &piece = s.pieces[at.warp];
        const float total = at.t ? sum[1] : sum[0], level = at.t ? reference[1] : reference[0];
        if (at.t < 2)
            tail().ends[at.row(at.t)] =
                RowEnd::of(p, piece, at.row(at.t), total == 0 ? 0 : __fdividef(1, total),
                           level + __log2f(total));
        if (at.thread == 0) header().whole = piece.whole;
    }
};

} // namespace mla::dense

#endif
