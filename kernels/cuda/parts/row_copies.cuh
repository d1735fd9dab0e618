// Copying the rows that a warp's lanes have found to shared memory, 16 bytes to a lane. Unlike bulk
// copies, which a warp starts one by one, these can permute a row's pieces.
#ifndef DECODED_KERNELS_CUDA_PARTS_ROW_COPIES_CUH
#define DECODED_KERNELS_CUDA_PARTS_ROW_COPIES_CUH

#include "kernels/cuda/ptx.cuh"

// ROW_LANES neighbouring lanes share a row, and take one in each round.
template <int ROW_LANES, int ROUNDS_ = 4> class RowCopies {
  public:
    static constexpr int ROUNDS = ROUNDS_;

    DEVICE static int row(int lane, int round) {
        return WARP_SIZE / ROW_LANES * round + lane / ROW_LANES;
    }

    // Lane first_lane + l gives the address of row l, or null if there is no such row.
    DEVICE RowCopies(const char *found, int lane, int first_lane = 0)
        : present(__ballot_sync(ALL_LANES, found != nullptr) >> (first_lane + row(lane, 0))) {
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const uintptr_t start =
                lane_read(reinterpret_cast<uintptr_t>(found), first_lane + row(lane, round));
            sources[round] = start + lane % ROW_LANES * sizeof(uint4);
        }
    }

    // The same in two steps and fewer instructions, where all rows exist and lie `stride` bytes
    // apart.
    DEVICE static const char *first_source(const char *found, int lane) {
        const uintptr_t start = lane_read(reinterpret_cast<uintptr_t>(found), row(lane, 0));
        return reinterpret_cast<const char *>(start) + lane % ROW_LANES * sizeof(uint4);
    }
    DEVICE static RowCopies evenly(const char *first_source, int64_t stride) {
        RowCopies copies;
        copies.present = ALL_LANES;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++)
            copies.sources[round] =
                reinterpret_cast<uintptr_t>(first_source) + row(0, round) * stride;
        return copies;
    }

    // The lane's piece of the ROW_LANES that begin at `first`. A row that does not exist becomes
    // zeros, since a weight of 0 would not hide a NaN that was there before. `shift` moves the
    // rows, in bytes.
    template <class... Policy>
    DEVICE void start(int round, int first, uint32_t to, int64_t shift, Policy... policy) const {
        async_copy_or_zeros(to, sources[round] + shift + first * sizeof(uint4),
                            present >> row(0, round) & 1, policy...);
    }
    DEVICE void start(int round, int first, const uint4 *to) const {
        start(round, first, shared_address(to), 0);
    }

  private:
    RowCopies() = default;

    uint32_t present; // a bit for each row, from the lane's first
    uintptr_t sources[ROUNDS];
};

#endif
