// gqa_decode on mma.sync and cp.async, which every chip from sm_80 on has. docs/kernels/gqa.md says
// why it has this shape. A block has one KV head. All of its warps load (load.cuh) and compute
// (attend_few.cuh, attend_many.cuh); shared.cuh says how they divide a piece.
#ifndef DECODED_KERNELS_CUDA_GQA_KERNEL_CUH
#define DECODED_KERNELS_CUDA_GQA_KERNEL_CUH

#include "kernels/cuda/gqa/attend_few.cuh"
#include "kernels/cuda/gqa/attend_many.cuh"
#include "kernels/cuda/gqa/kernels.h"
#include "kernels/cuda/gqa/load.cuh"
#include "kernels/gpu/attention/shares.cuh"

namespace gqa {

// A slot is refilled as soon as it has been read, and no warp waits for another.
template <class T>
DEVICE void run_apart(Shared<T> &s, const Piece &piece, Loader<T> &loader, FewRows<T> &attention) {
    auto &keys = s.slots[2 * T::warp()], &values = s.slots[2 * T::warp() + 1];
#pragma unroll 1
    for (int left = piece.count - T::first_token(); left > 0; left -= T::STRIDE) {
        loader.next_tile();
        wait_for_async_groups<1>();
        __syncwarp();
        attention.score(keys);
        __syncwarp();
        loader.start_keys(keys);
        wait_for_async_groups<1>();
        __syncwarp();
        attention.add(values);
        __syncwarp();
        loader.start_values(values);
    }
}

// The barrier that shows one slot full also shows the one before it free.
template <class T, class Attention>
DEVICE void run_together(Shared<T> &s, const Piece &piece, Loader<T> &loader,
                         Attention &attention) {
    loader.next_tile();
    loader.start_keys(s.slots[2]);
#pragma unroll 1
    for (int left = piece.count, slot = 0; left > 0; left -= T::STRIDE, slot ^= 2) {
        const bool busy = attention.sees_more();
        wait_for_async_groups<2>();
        __syncthreads();
        loader.start_values(s.slots[slot ^ 3]);
        if (busy) attention.score(s.slots[slot]);
        wait_for_async_groups<2>();
        __syncthreads();
        loader.next_tile();
        loader.start_keys(s.slots[slot]);
        if (busy) attention.add(s.slots[slot + 1]);
    }
}

// A block's first piece is a guess: its addresses are worked out while the previous kernel ends,
// and checked while its first rows arrive. False if they were wrong.
template <class T>
DEVICE bool attend_piece(const Params &p, Shared<T> &s, const Piece &piece, Guess<WINDOW> &guess) {
    const int first_slot = T::APART ? 2 * T::warp() : 0;
    Loader<T> loader(p, piece);
    Queries<T> queries(p, piece);
    if (guess.pending()) guess.wait();
    queries.load();
    loader.start_keys(s.slots[first_slot]);
    const float key_factor = scalar_or_one(p.cache.scale, T::FP8);
    const float value_factor = T::FP8 ? load_once<float>(p.value_scale) : 1;
    const bool doubted = guess.pending() && !p.settled;
    const Bounds again = doubted ? guess.read_again(p) : Bounds{};
    const int entry = doubted ? loader.read_again() : 0;
    loader.start_values(s.slots[first_slot + 1]);
    if (T::HANDS_OVER) hand_over(p, piece, s.schedule.total);
    std::conditional_t<T::PROMPT, ManyRows<T>, FewRows<T>> attention(p, s, piece);
    queries.store(p, piece, s, key_factor * p.sm_scale * LOG2_E);
    if (T::thread() == 0) s.value_factor = value_factor;
    if (!doubted) {
        guess.confirm();
        __syncthreads();
    } else if (guess.failed(again, loader.differs_from(entry))) {
        wait_for_async_copies();
        return false;
    }
    loader.confirm();

    if constexpr (T::APART)
        run_apart(s, piece, loader, attention);
    else
        run_together(s, piece, loader, attention);
    __syncthreads();
    attention.finish(piece.rows);
    store_results<T>(p, piece, s.sums, s.value_factor);
    __syncthreads();
    return true;
}

// False if the guess was wrong, and then nothing has been done.
template <class T> DEVICE bool attend_pieces(const Params &p, Shared<T> &s, Guess<WINDOW> &guess) {
    guess.open(p, s.schedule);
    if (T::HANDS_OVER) open_handover(p);
    do {
        Piece piece;
        for (Cursor cursor(s.schedule); cursor.next(p, piece);) {
            Piece &kept = s.pieces[T::warp()];
            if (T::lane() == 0) kept = piece;
            __syncwarp();
            if (!attend_piece(p, s, kept, guess)) return false;
        }
    } while (s.schedule.next_window(p));
    if (T::HANDS_OVER) close_handover(p, s.schedule);
    if (!guess.pending()) return true;
    guess.wait();
    return p.settled || !guess.failed(guess.read_again(p));
}

template <class T>
__global__ void __maxnreg__(T::REGISTERS) gqa_attend(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) char memory[];
    __builtin_assume(p.shape.addressing == KV_TABLE);
    Guess<WINDOW> guess(p);
#pragma unroll 1
    while (!attend_pieces(p, *reinterpret_cast<Shared<T> *>(memory), guess)) {
    }
}

template <class T> AttentionKernel describe(int unit_shift) {
    return {gqa_attend<T>, T::THREADS, sizeof(Shared<T>), T::ROWS,
            unit_shift,    T::BLOCKS,  MAX_PIECES,        T::HANDS_OVER && !overlaps_launches()};
}

} // namespace gqa

#endif
