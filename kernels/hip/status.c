/* HIP's status codes as dcd_errors, and the two calls that kernels make of the runtime.
 *
 * ROCm answers a fault in a kernel by aborting the process, so device_error is seldom seen: the
 * keeper sees the engine die instead, and starts another all the same. */
#include "kernels/hip/status.h"
#include "kernels/hip/ops.h"

dcd_code hip_status_code(gpu_status status) {
    switch (status) {
    case hipErrorOutOfMemory:
    case hipErrorOperatingSystem:
        return DCD_OUT_OF_MEMORY;
    case hipErrorInvalidValue:
    case hipErrorInvalidConfiguration:
    case hipErrorInvalidDevicePointer:
    case hipErrorInvalidHandle:
    case hipErrorLaunchOutOfResources:
    case hipErrorHostMemoryAlreadyRegistered:
    case hipErrorIllegalState:
    case hipErrorStreamCaptureUnsupported:
    case hipErrorStreamCaptureInvalidated:
    case hipErrorStreamCaptureMerge:
    case hipErrorStreamCaptureUnmatched:
    case hipErrorStreamCaptureUnjoined:
    case hipErrorStreamCaptureIsolation:
    case hipErrorStreamCaptureImplicit:
    case hipErrorStreamCaptureWrongThread:
        return DCD_BAD_ARGUMENT;
    case hipErrorNotSupported:
    case hipErrorNoBinaryForGpu:
    case hipErrorInvalidDeviceFunction: /* likewise */
        return DCD_UNSUPPORTED;
    default:
        return DCD_DEVICE_ERROR;
    }
}

const char *hip_status_text(gpu_status status) { return hipGetErrorString((hipError_t)status); }

dcd_code hip_load_kernel(const void *kernel, dcd_error *error) {
    hipFuncAttributes attributes;
    return gpu_check(cleared(hipFuncGetAttributes(&attributes, kernel)), "loading a kernel", error);
}

dcd_code hip_launch_kernel(const void *kernel, hip_grid grid, void **arguments,
                           backend_stream *stream, dcd_error *error) {
    const dim3 blocks = {grid.blocks_x, grid.blocks_y, 1}, threads = {grid.threads, 1, 1};
    return gpu_check(cleared(hipLaunchKernel(kernel, blocks, threads, arguments, grid.shared_bytes,
                                             (hipStream_t)stream)),
                     "launching a kernel", error);
}
