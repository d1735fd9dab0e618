// Fills every SM's shared memory with bytes of 0xff, which are NaN and -1. A kernel finds there
// what the one before it left, so only this shows that it counts on nothing.
#include <cuda_runtime.h>

namespace {

__global__ void fill(int words) {
    extern __shared__ int memory[];
    for (int i = threadIdx.x; i < words; i += blockDim.x)
        static_cast<volatile int *>(memory)[i] = -1;
    __nanosleep(5000); // so that no SM takes two blocks, and another none
}

} // namespace

// Gives a cudaError_t.
extern "C" int poison_shared_memory(void *stream) {
    int bytes = 0, processors = 0;
    cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
    cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0);
    cudaFuncSetAttribute(fill, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    fill<<<processors, 1024, bytes, static_cast<cudaStream_t>(stream)>>>(bytes / 4);
    return cudaGetLastError();
}
