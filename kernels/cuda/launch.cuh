// The host side of a kernel: preparing it in a plan, and launching it with a checked result.
#ifndef DECODED_KERNELS_CUDA_LAUNCH_CUH
#define DECODED_KERNELS_CUDA_LAUNCH_CUH

#include "kernels/backend.h"
#include "kernels/cuda/chip.h"
#include "kernels/cuda/status.h"

#include <cuda_runtime.h>

struct LaunchShape {
    dim3 grid, block;
    size_t shared_bytes = 0; // dynamic
    unsigned cluster = 1;    // blocks along x; more only if has_clusters()
    bool dependent = false; // may start before the previous kernel ends; see wait_for_previous_grid
};

inline bool has_clusters() { return cuda_chip.bulk_copies; }
// Otherwise `dependent` changes nothing.
inline bool overlaps_launches() { return cuda_chip.bulk_copies; }

// Loads the kernel on the current device, so that no launch has to, and lets it use all of an SM's
// shared memory. The limit is the same for every plan, so plans do not disturb each other.
//
// With one split between shared memory and L1 for all kernels, an SM need not drain to change it.
// But a load into registers holds its line of the L1 while it is in flight, so a kernel that
// streams that way `needs_l1`, and gets only the shared memory that it uses.
template <class Kernel>
dcd_code prepare_kernel(Kernel *kernel, const device_info *device, dcd_error *error,
                        bool needs_l1 = false) {
    cudaFuncAttributes attributes;
    TRY(cuda_check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel", error));
    TRY(cuda_check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                        needs_l1 ? cudaSharedmemCarveoutDefault
                                                 : cudaSharedmemCarveoutMaxShared),
                   "choosing a kernel's shared memory", error));
    const int dynamic_bytes = device->shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    return cuda_check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "raising a kernel's shared memory limit", error);
}

// Gives use(config), for a launch of that shape.
template <class Use> auto with_config(const LaunchShape &shape, backend_stream *stream, Use use) {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {shape.grid,         shape.block,
                                 shape.shared_bytes, reinterpret_cast<cudaStream_t>(stream),
                                 attributes,         0};
    if (shape.cluster > 1) {
        cudaLaunchAttribute &attribute = attributes[config.numAttrs++];
        attribute.id = cudaLaunchAttributeClusterDimension;
        attribute.val.clusterDim = {shape.cluster, 1, 1};
    }
    if (shape.dependent && overlaps_launches()) {
        cudaLaunchAttribute &attribute = attributes[config.numAttrs++];
        attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attribute.val.programmaticStreamSerializationAllowed = 1;
    }
    return use(&config);
}

template <class... Parameters, class... Arguments>
dcd_code launch_kernel(void (*kernel)(Parameters...), const LaunchShape &shape,
                       backend_stream *stream, dcd_error *error, const Arguments &...arguments) {
    const auto launch = [&](auto config) {
        return cudaLaunchKernelEx(config, kernel, arguments...);
    };
    return cuda_check(with_config(shape, stream, launch), "launching a kernel", error);
}

// That the card runs at once. A cluster lies within one of its GPCs, which leaves some SMs over.
template <class Kernel> int most_clusters(Kernel *kernel, LaunchShape shape) {
    int clusters = 0;
    const auto ask = [&](auto config) {
        return cudaOccupancyMaxActiveClusters(&clusters, kernel, config);
    };
    shape.dependent = false;
    return with_config(shape, nullptr, ask) == cudaSuccess ? clusters : 0;
}

#endif
