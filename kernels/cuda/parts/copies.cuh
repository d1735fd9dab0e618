// Bulk copies as every chip can make them. Where there are none, the whole warp copies each run of
// bytes with cp.async. Addresses and sizes are multiples of 16.
#ifndef DECODED_KERNELS_CUDA_PARTS_COPIES_CUH
#define DECODED_KERNELS_CUDA_PARTS_COPIES_CUH

#include "kernels/cuda/ptx.cuh"

namespace copies {

DEVICE void spread_over_warp(uint32_t to, const char *from, int bytes) {
    constexpr int PIECE = sizeof(uint4);
#pragma unroll 4
    for (int at = threadIdx.x % WARP_SIZE * PIECE; at < bytes; at += WARP_SIZE * PIECE)
        async_copy<PIECE>(to + at, from + at);
}

DEVICE void arrive_behind_copies(Mbarrier &done) {
    done.await_async_copies();
    __syncwarp();
    done.arrive_if(threadIdx.x % WARP_SIZE == 0);
}

} // namespace copies

// True in the threads of a converged warp that call copy_runs, all with the same arguments.
DEVICE bool copies_runs() { return !HAS_BULK_COPIES || elect_one(); }

// COUNT runs of `bytes`, and one arrival on `done`. There may be a cache policy.
template <int COUNT, class... Policy>
DEVICE void copy_runs(char *to, int to_step, const char *from, int64_t from_step, int bytes,
                      Mbarrier &done, Policy... policy) {
    if constexpr (HAS_BULK_COPIES) done.arrive_expecting(COUNT * bytes);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if constexpr (HAS_BULK_COPIES)
            bulk_copy(to + i * to_step, from + i * from_step, bytes, done, policy...);
        else
            copies::spread_over_warp(shared_address(to + i * to_step), from + i * from_step, bytes);
    if constexpr (!HAS_BULK_COPIES) copies::arrive_behind_copies(done);
}

// The same, sooner, where no run has over MOST bytes.
template <int COUNT, int MOST>
DEVICE void copy_short_runs(char *to, int to_step, const char *from, int64_t from_step, int bytes,
                            Mbarrier &done, uint64_t policy) {
    if (HAS_BULK_COPIES) return copy_runs<COUNT>(to, to_step, from, from_step, bytes, done, policy);
    constexpr int PIECE = sizeof(uint4);
    const int own = threadIdx.x % WARP_SIZE * PIECE;
#pragma unroll
    for (int at = 0; at < MOST; at += WARP_SIZE * PIECE)
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (own + at < bytes)
                async_copy<PIECE>(shared_address(to) + i * to_step + own + at,
                                  from + i * from_step + own + at);
    copies::arrive_behind_copies(done);
}

// By a converged warp: a run for each lane in the mask `lanes`, and one arrival on `done`, by lane
// 0. There may be a cache policy.
template <class... Policy>
DEVICE void copy_lanes_runs(uint32_t lanes, char *to, const char *from, int bytes, Mbarrier &done,
                            Policy... policy) {
    if constexpr (HAS_BULK_COPIES) {
        const int lane = threadIdx.x % WARP_SIZE;
        if (lane == 0) done.arrive_expecting(__popc(lanes) * bytes);
        if (lanes >> lane & 1) bulk_copy(to, from, bytes, done, policy...);
    } else {
#pragma unroll 2
        for (int left = __popc(lanes); left > 0; left--, lanes &= lanes - 1) {
            const int owner = __ffs(lanes) - 1;
            const uintptr_t source = lane_read(reinterpret_cast<uintptr_t>(from), owner);
            copies::spread_over_warp(lane_read(shared_address(to), owner),
                                     reinterpret_cast<const char *>(source), bytes);
        }
        copies::arrive_behind_copies(done);
    }
}

// The same, sooner, where the runs have BYTES each and `lanes` are among COUNT from `first_lane`.
template <int COUNT, int BYTES>
DEVICE void copy_lanes_rows(uint32_t lanes, int first_lane, char *to, const char *from,
                            Mbarrier &done, uint64_t policy) {
    if (HAS_BULK_COPIES) return copy_lanes_runs(lanes, to, from, BYTES, done, policy);
    constexpr int PIECE = sizeof(uint4), ROW_LANES = 8;
    const int lane = threadIdx.x % WARP_SIZE, own = lane % ROW_LANES * PIECE;
#pragma unroll
    for (int row = 0; row < COUNT; row += WARP_SIZE / ROW_LANES) {
        const int owner = first_lane + row + lane / ROW_LANES;
        const uint32_t target = lane_read(shared_address(to), owner) + own;
        const auto *source =
            reinterpret_cast<const char *>(lane_read(reinterpret_cast<uintptr_t>(from), owner)) +
            own;
#pragma unroll
        for (int at = 0; at < BYTES; at += ROW_LANES * PIECE)
            if ((lanes >> owner & 1) && at + own < BYTES)
                async_copy<PIECE>(target + at, source + at);
    }
    copies::arrive_behind_copies(done);
}

// Before a thread that has called any of these ends.
DEVICE void finish_runs() {
    if constexpr (!HAS_BULK_COPIES) wait_for_async_copies();
}

#endif
