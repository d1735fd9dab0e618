// The host side of a kernel: preparing it in a plan, and launching it with a checked result.
#ifndef DECODED_KERNELS_HIP_LAUNCH_CUH
#define DECODED_KERNELS_HIP_LAUNCH_CUH

#include "kernels/hip/ops.h"
#include "kernels/hip/wave.cuh"

struct LaunchShape {
    dim3 grid, block;
    size_t shared_bytes = 0; // dynamic
    unsigned cluster = 1;    // always
    bool dependent = false;  // ignored: a kernel starts once the one before it has ended
};

inline bool has_clusters() { return false; }
constexpr int blocks_per_sm(int on_hopper, int) { return on_hopper; }

template <class Kernel>
dcd_code prepare_kernel(Kernel *kernel, const device_info *, dcd_error *error, bool = false) {
    return hip_load_kernel(handle_of(kernel), error);
}

// Naming this type deduces nothing, so an argument is converted to the kernel's parameter.
template <class T> using Exactly = typename std::enable_if<true, T>::type;

template <class... Parameters>
dcd_code launch_kernel(void (*kernel)(Parameters...), const LaunchShape &shape,
                       backend_stream *stream, dcd_error *error, Exactly<Parameters>... arguments) {
    void *addresses[] = {&arguments...};
    const hip_grid grid = {shape.grid.x, shape.grid.y, shape.block.x, shape.shared_bytes};
    return hip_launch_kernel(handle_of(kernel), grid, addresses, stream, error);
}

#endif
