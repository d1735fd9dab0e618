// How the rows of o reach the threads that normalise them, when SPLIT blocks share a head.
#ifndef DECODED_KERNELS_GPU_GDN_EXCHANGE_CUH
#define DECODED_KERNELS_GPU_GDN_EXCHANGE_CUH

#include "kernels/gpu/gdn/rows.cuh"

namespace gdn {

// It lies in shared memory, and all threads call each function. Tokens take turns with two vectors.
template <int SPLIT> struct Exchange;

template <> struct Exchange<1> {
    Vector o[2];

    DEVICE void open() {}
    // Whether all blocks have this many tokens to run. What they have loaded is then theirs.
    DEVICE bool agree(int) {
        __syncthreads();
        return true;
    }
    DEVICE void send(int turn, int row, float value) {
        if (threadIdx.x % ROW_LANES == 0) o[turn % 2].value[row] = value;
    }
    DEVICE const Vector &receive(int turn) {
        __syncthreads();
        return o[turn % 2];
    }
};

#ifdef DECODED_HIP_LANGUAGE
constexpr int MOST_SPLIT = 1;
#else
constexpr int MOST_SPLIT = 4;

// The blocks are a cluster. Each sends to all and waits for all, so none gets two tokens ahead or
// ends while another still sends to it.
template <int SPLIT> struct Exchange {
    Vector o[2];
    Mbarrier arrived[2];
    int counts[SPLIT];

    DEVICE void open() {
        if (threadIdx.x < 2) {
            arrived[threadIdx.x].init(1);
            fence_mbarrier_init();
        }
        cluster_arrive_relaxed();
    }
    DEVICE bool agree(int count) {
        cluster_wait();
        if (threadIdx.x < SPLIT)
            store_in_block(address_in_block(&counts[blockIdx.x % SPLIT], threadIdx.x), count);
        cluster_sync();
        bool same = true;
#pragma unroll
        for (int other : counts) same = same && other == count;
        return same;
    }
    DEVICE void send(int turn, int row, float value) {
        const int block = threadIdx.x % ROW_LANES;
        if (block < SPLIT)
            store_async(address_in_block(&o[turn % 2].value[row], block), value,
                        address_in_block(&arrived[turn % 2], block));
    }
    DEVICE const Vector &receive(int turn) {
        if (threadIdx.x == 0) arrived[turn % 2].arrive_expecting(sizeof(Vector));
        arrived[turn % 2].wait(turn / 2 % 2);
        return o[turn % 2];
    }
};
#endif

} // namespace gdn

#endif
