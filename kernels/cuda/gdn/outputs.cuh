// How the rows of o reach block 0 of a head, which normalises them.
#ifndef DECODED_KERNELS_CUDA_GDN_OUTPUTS_CUH
#define DECODED_KERNELS_CUDA_GDN_OUTPUTS_CUH

#include "kernels/cuda/gdn/mailbox.cuh"
#include "kernels/cuda/gdn/shared.cuh"

namespace gdn::slots {

template <int COUNT, class Number> DEVICE Number least(const Number (&numbers)[8]) {
    static_assert(COUNT <= 8);
    Number found = numbers[0];
#pragma unroll
    for (int i = 1; i < COUNT; i++) found = min(found, numbers[i]);
    return found;
}

// Within a block or a cluster. Unlike a cluster barrier, st.async and its mbarrier do not wait
// for the stores of the state.
template <class T, bool = T::MAILS> struct Outputs {
    Shared &shared;

    DEVICE Outputs(const Decode &, const Head &, Shared &shared) : shared(shared) {}

    DEVICE void open() const {
        if constexpr (T::SPLIT > 1) {
            if (threadIdx.x == 0) {
                shared.outputs_arrived.init(T::SPLIT);
                fence_mbarrier_init();
            }
            cluster_arrive_relaxed();
        }
    }
    DEVICE void announce(int rank, int tokens) const {
        if constexpr (T::SPLIT > 1) {
            cluster_wait();
            if (threadIdx.x != 0) return;
            const uint32_t arrived = address_in_block(&shared.outputs_arrived, 0);
            arrive_expecting_in_block(arrived, (tokens * T::BLOCK_ROWS + 1) * sizeof(float));
            store_async(address_in_block(&shared.block_counts[rank], 0), tokens, arrived);
        }
    }
    DEVICE void send(Token &token, int row, float o) const {
        if constexpr (T::SPLIT > 1)
            store_async(address_in_block(&token.o[row], 0), o,
                        address_in_block(&shared.outputs_arrived, 0));
        else
            token.o[row] = o;
    }
    // Every thread of block 0 calls this, and learns how many of its `tokens` have all their rows.
    // Warp 0 always waits, to outlive the others' stores.
    DEVICE int await(int tokens) const {
        if constexpr (T::SPLIT == 1) {
            __syncthreads();
            return tokens;
        } else {
            if (static_cast<int>(threadIdx.x / WARP_SIZE) >= max(tokens, 1)) return 0;
            shared.outputs_arrived.wait(0);
            return static_cast<int>(least<T::SPLIT>(shared.block_counts));
        }
    }
};

// Between blocks that are no cluster. They may see different indices if a client changes them. So
// each sends for as many tokens as the shape allows, zeros for those that it does not run, and
// block 0 receives them all.
template <class T> struct Outputs<T, true> {
    Shared &shared;
    int width;
    Mailbox *mailboxes;

    DEVICE Outputs(const Decode &call, const Head &head, Shared &shared)
        : shared(shared), width(call.shape.width),
          mailboxes(call.mailboxes + (blockIdx.z * call.shape.value_heads + head.value) * width) {}

    DEVICE void open() const { only_if<!HAS_BULK_COPIES>(); }
    DEVICE void announce(int rank, int tokens) const {
        static_assert(T::THREADS >= MOST_TOKENS * T::BLOCK_ROWS);
        const int unused = tokens + threadIdx.x / T::BLOCK_ROWS;
        if (unused < width)
            mailboxes[unused].send(rank * T::BLOCK_ROWS + threadIdx.x % T::BLOCK_ROWS, 0);
    }
    DEVICE void send(Token &token, int row, float o) const {
        mailboxes[&token - shared.tokens].send(row, o);
    }
    DEVICE int await(int tokens) const {
        for_each_own_token<T>(width, [&](int, int t) {
            reinterpret_cast<float4 *>(shared.tokens[t].o)[threadIdx.x % WARP_SIZE] =
                mailboxes[t].receive();
        });
        return tokens;
    }
};

} // namespace gdn::slots

#endif
