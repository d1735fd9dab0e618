// What CUDA adds to the plans of kernels/gpu/attention/plan.cuh.
#ifndef DECODED_KERNELS_CUDA_ATTENTION_PLAN_CUH
#define DECODED_KERNELS_CUDA_ATTENTION_PLAN_CUH

#include "kernels/gpu/attention/plan.cuh"

namespace attention {
namespace {

// Two kernels share an SM only if they divide its L1 and shared memory alike.
dcd_code finish_cuda_plan(const device_info *device, const attention_shape &shape,
                          const Choice &choice, op_plan *plan, dcd_error *error) {
    for (Kernel kernel : {choice.usual.attention.kernel, choice.quick.attention.kernel,
                          merge_kernel(shape.value_columns)})
        if (kernel)
            TRY(cuda_check(cudaFuncSetAttribute(kernel,
                                                cudaFuncAttributePreferredSharedMemoryCarveout,
                                                cudaSharedmemCarveoutMaxShared),
                           "choosing a kernel's share of shared memory", error));
    return finish_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace attention

#endif
