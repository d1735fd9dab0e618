// The CUDA names that rig_gpu.cu uses, for HIP. Kernels see no header of ROCm, so its few calls are
// declared here.
#ifndef DECODED_BENCH_RIG_HIP_CUH
#define DECODED_BENCH_RIG_HIP_CUH

#include "kernels/hip/launch.cuh"

using cudaError_t = int;
using cudaEvent_t = struct ihipEvent_t *;
using cudaStream_t = struct ihipStream_t *;
constexpr cudaError_t cudaSuccess = 0;

extern "C" {
const char *hipGetErrorString(cudaError_t status);
cudaError_t hipSetDevice(int ordinal);
cudaError_t hipEventCreate(cudaEvent_t *event);
cudaError_t hipEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t hipEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t stop);
}

#define cudaGetErrorString hipGetErrorString
#define cudaSetDevice hipSetDevice
#define cudaEventCreate hipEventCreate
#define cudaEventRecord hipEventRecord
#define cudaEventElapsedTime hipEventElapsedTime

DEVICE uint4 __ldcs(const uint4 *address) {
    return bit_cast<uint4>(load_streaming(reinterpret_cast<const f32x4 *>(address)));
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    return hipLaunchKernel(handle_of(kernel), grid, block, arguments, shared_bytes, stream);
}

#endif
