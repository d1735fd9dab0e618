// A ring of slots in shared memory, which loaders fill and workers empty in the same order:
//
//     loader                                    worker
//     barriers.wait_until_empty(place);         barriers.wait_until_full(place);
//     copies that count on barriers.full_at()   reads the slot
//     place.advance();                          barriers.release(place); place.advance();
#ifndef DECODED_KERNELS_CUDA_PARTS_RING_CUH
#define DECODED_KERNELS_CUDA_PARTS_RING_CUH

#include "kernels/cuda/ptx.cuh"

// A thread's place: the slot, and the parity of that slot's barriers.
struct RingPlace {
    int slot = 0, parity = 0;

    DEVICE void advance(int slots) {
        if (++slot < slots) return;
        slot = 0;
        parity ^= 1;
    }
};

// A place in a ring whose size is known to the compiler.
template <int SLOTS> struct Ring : RingPlace {
    DEVICE void advance() { RingPlace::advance(SLOTS); }
};

// Every lane's earlier accesses come before the warp's one arrival.
DEVICE void arrive_as_warp(Mbarrier &barrier) {
    __syncwarp();
    if (elect_one()) barrier.arrive();
}

// In shared memory, for a ring of up to SLOTS.
template <int SLOTS> struct RingBarriers {
    Mbarrier full[SLOTS], empty[SLOTS];

    // The arrivals that fill a slot, and that empty it. One thread calls this, and then a fence.
    DEVICE void init(int loaders, int workers) {
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) {
            full[slot].init(loaders);
            empty[slot].init(workers);
        }
    }

    DEVICE Mbarrier &full_at(RingPlace place) { return full[place.slot]; }
    DEVICE void wait_until_empty(RingPlace place) {
        empty[place.slot].wait_patiently(place.parity ^ 1);
    }
    DEVICE void wait_until_full(RingPlace place) { full[place.slot].wait(place.parity); }

    // One arrival for the warp. Its loads from the slot must have ended, or the next bulk copy can
    // overtake them: store something that depends on them first, pass a barrier, or call
    // fence_async_proxy.
    DEVICE void release(RingPlace place) { arrive_as_warp(empty[place.slot]); }
};

#endif
