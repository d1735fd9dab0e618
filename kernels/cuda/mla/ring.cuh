// A thread's place in a ring of shared memory: the slot, and the parity of that slot's barriers.
#ifndef DECODED_KERNELS_CUDA_MLA_RING_CUH
#define DECODED_KERNELS_CUDA_MLA_RING_CUH

#include "kernels/cuda/ptx.cuh"

namespace mla {

template <int SLOTS> struct Ring {
    int slot = 0, parity = 0;

    DEVICE void advance() {
        if (++slot < SLOTS) return;
        slot = 0;
        parity ^= 1;
    }
};

} // namespace mla

#endif
