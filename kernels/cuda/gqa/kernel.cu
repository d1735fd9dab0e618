// gqa_decode on mma.sync and cp.async, which every chip from sm_80 on has. docs/kernels/gqa.md says
// why it has this shape.
//
// A block has one KV head. All of its warps load (load.cuh) and compute (attend.cuh), in step:
//
//     wait for a tile's keys,   barrier,  refill the slot before them,  scores
//     wait for its values,      barrier,  refill the keys' slot,        softmax and sums
//
// For single tokens four warps share 16 query rows. For prompts eight warps have 16 each.
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/gqa/attend.cuh"
#include "kernels/cuda/gqa/load.cuh"

namespace gqa {
namespace {

template <class T> DEVICE void attend_piece(const Params &p, Shared<T> &s, const Piece &piece) {
    Loader<T> loader(p, s, piece);
    const Queries<T> queries(p, piece);
    const float key_factor = scalar_or_one(p.cache.scale, T::FP8);
    const float value_factor = T::FP8 ? load_once<float>(p.value_scale) : 1;
    __syncthreads(); // the last piece's sums have been read
#pragma unroll 1
    for (int i = 1; i < T::SLOTS; i++) loader.start_slot();
    queries.store(s, key_factor * p.sm_scale * LOG2_E);

    Attention<T> attention(p, s, piece);
    Ring<T::SLOTS> ring;
    const auto next_slot = [&]() -> const auto & {
        wait_for_async_groups<T::SLOTS - 2>();
        __syncthreads();
        loader.start_slot();
        const int slot = ring.slot;
        ring.advance();
        return s.slots[slot];
    };
#pragma unroll 1
    for (int left = piece.count; left > 0; left -= T::TILE) {
        const bool busy = attention.sees_more();
        const auto &keys = next_slot();
        if (busy) attention.score(keys);
        const auto &values = next_slot();
        if (busy) attention.add(values);
    }
    __syncthreads();
    attention.finish(value_factor);
    store_results<T>(p, piece, s.sums, s.totals);
}

template <class T>
__global__ void __launch_bounds__(T::THREADS, T::SHARERS > 1 ? 3 : 1)
    gqa_attend(const __grid_constant__ Params p) {
    extern __shared__ __align__(128) char memory[];
    auto &s = *reinterpret_cast<Shared<T> *>(memory);
    open_with_head_start(p, s.schedule, s.head_start);
    do {
        Piece piece;
        for (HeadStartCursor cursor(s.schedule, s.head_start); cursor.next(p, piece);)
            attend_piece(p, s, piece);
    } while (s.schedule.next_window(p));
}

template <class T> AttentionKernel describe() {
    return {gqa_attend<T>, T::THREADS, sizeof(Shared<T>), T::ROWS, T::TILE == 32 ? 5 : 6};
}

// A ring of 64 KiB keeps the memory busy, and leaves room for the kernels before and after.
template <int COLUMNS, bool FP8> AttentionKernel choose_tiling(int rows, int shared_bytes) {
    constexpr int ROW_BYTES = FP8 ? COLUMNS : 2 * COLUMNS, TILE = ROW_BYTES == 512 ? 32 : 64;
    const AttentionKernel prompts = describe<Tiling<COLUMNS, FP8, 8, 1, 64, 4>>();
    if (rows > WARP_ROWS && prompts.shared_bytes <= shared_bytes) return prompts;
    AttentionKernel tokens = describe<Tiling<COLUMNS, FP8, 1, 4, TILE, ROW_BYTES <= 128 ? 8 : 4>>();
    tokens.blocks_per_processor = 2;
    return tokens;
}

template <int COLUMNS>
AttentionKernel choose_kernel(const attention_shape &shape, int shared_bytes) {
    return shape.format == KV_FP8 ? choose_tiling<COLUMNS, true>(usual_rows(shape), shared_bytes)
                                  : choose_tiling<COLUMNS, false>(usual_rows(shape), shared_bytes);
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const attention_shape &shape = op->gqa_decode;
    Choice choice = {};
    choice.attention = shape.key_columns == 64    ? choose_kernel<64>(shape, device->shared_bytes)
                       : shape.key_columns == 128 ? choose_kernel<128>(shape, device->shared_bytes)
                                                  : choose_kernel<256>(shape, device->shared_bytes);
    choice.early_rows = 0;
    return finish_cuda_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, attention::launch_decode);
