// The sizes of the kernel with a slot for each draft, and its shared memory. kernel.cuh says who
// holds what.
#ifndef DECODED_KERNELS_CUDA_GDN_SHARED_CUH
#define DECODED_KERNELS_CUDA_GDN_SHARED_CUH

#include "kernels/gpu/gdn/head.cuh"

namespace gdn::slots {

constexpr int MOST_TOKENS = 8;

template <class State, int SPLIT_, int WARPS_, int LANES_, int GROUP_, bool STREAMING_,
          int BLOCKS_PER_SM_, bool MAILS_ = false>
struct Tiling {
    static constexpr int SPLIT = SPLIT_, WARPS = WARPS_, LANES = LANES_, GROUP = GROUP_;
    static constexpr int BLOCKS_PER_SM = BLOCKS_PER_SM_;
    static constexpr bool STREAMING = STREAMING_; // the state is marked for early eviction
    static constexpr bool MAILS = MAILS_; // the blocks of a head are no cluster: see mailbox.cuh
    static constexpr bool F32 = sizeof(State) == 4;
    using Stored = State;

    static constexpr int THREADS = WARPS * WARP_SIZE;
    static constexpr int BLOCK_ROWS = GDN_HEAD / SPLIT;
    static constexpr int ROW_STEP = THREADS / LANES, ROWS = BLOCK_ROWS / ROW_STEP;
    // A thread's part of a row: as 16-byte vectors in memory, and as quads of four floats.
    static constexpr int VECTORS = GDN_HEAD * sizeof(State) / 16 / LANES;
    static constexpr int QUADS = GDN_HEAD / 4 / LANES;
    static constexpr int WARP_TOKENS = divide_up<int>(MOST_TOKENS, WARPS);
    static_assert(ROWS >= GROUP && ROWS % GROUP == 0 && VECTORS >= 1);

    // Where quad `quad` of q or k lies in shared memory. A bf16 vector is two quads, which lie
    // apart so that neighbouring lanes read neighbouring banks.
    static DEVICE int place_of(int quad) { return F32 ? quad : quad / 2 + quad % 2 * 16; }
    // The same for a thread's own j-th quad.
    static DEVICE int own_place(int j) {
        return (F32 ? j * LANES : j / 2 * LANES + j % 2 * 16) + threadIdx.x % LANES;
    }
};

struct Head {
    int key, value;
    int rank; // of this block among the head's
};

struct alignas(16) Token {
    float4 q[WARP_SIZE], k[WARP_SIZE]; // normalised; see place_of
    float v[GDN_HEAD];
    float4 gain[WARP_SIZE]; // norm_weight * activation(gate); in block 0
    float o[GDN_HEAD];      // in block 0
    float decay, beta, k_dot_q;
    int destination;
};

struct Shared {
    Token tokens[MOST_TOKENS];
    int first; // of the tokens to run
    alignas(16) int warp_counts[8];
    alignas(16) float block_counts[8]; // in block 0
    Mbarrier outputs_arrived;
};

// Calls visit(i, t) for this warp's i-th token, which is the request's t-th.
template <class T, class Visit> DEVICE void for_each_own_token(int count, Visit visit) {
#pragma unroll
    for (int i = 0; i < T::WARP_TOKENS; i++) {
        const int t = threadIdx.x / WARP_SIZE + i * T::WARPS;
        if (t < count) visit(i, t);
    }
}

} // namespace gdn::slots

#endif
