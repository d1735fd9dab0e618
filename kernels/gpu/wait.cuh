// Waiting for the previous kernel with nothing left to work out before the next load.
#ifndef DECODED_KERNELS_GPU_WAIT_CUH
#define DECODED_KERNELS_GPU_WAIT_CUH

#include "kernels/gpu/platform.cuh"

// wait_for_previous_grid, once these addresses are known. One of them is even. ptxas does not see
// `pin`, and would move the wait above their arithmetic if it did not seem to depend on them.
template <class... T> DEVICE void wait_with_addresses(T *&...addresses) {
    (pin(addresses), ...);
    if (~(reinterpret_cast<uintptr_t>(addresses) & ...)) wait_for_previous_grid();
}

#endif
