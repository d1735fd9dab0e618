/* Which of CUDA's errors end a context. Those are "sticky": every later call fails the same way. */
#include "kernels/cuda/status.h"

dcd_code cuda_status_code(gpu_status status) {
    switch (status) {
    case cudaErrorMemoryAllocation:
    case cudaErrorOperatingSystem: /* no more descriptors, mappings or pages that can be pinned */
        return DCD_OUT_OF_MEMORY;
    case cudaErrorInvalidValue:
    case cudaErrorInvalidConfiguration:
    case cudaErrorInvalidResourceHandle:
    case cudaErrorInvalidClusterSize:
    case cudaErrorLaunchOutOfResources:
    case cudaErrorCooperativeLaunchTooLarge:
    case cudaErrorHostMemoryAlreadyRegistered:
    case cudaErrorIllegalState:
    case cudaErrorStreamCaptureUnsupported:
    case cudaErrorStreamCaptureInvalidated:
    case cudaErrorStreamCaptureMerge:
    case cudaErrorStreamCaptureUnmatched:
    case cudaErrorStreamCaptureUnjoined:
    case cudaErrorStreamCaptureIsolation:
    case cudaErrorStreamCaptureImplicit:
    case cudaErrorStreamCaptureWrongThread:
        return DCD_BAD_ARGUMENT;
    case cudaErrorNotSupported:
    case cudaErrorNotPermitted:
    case cudaErrorNoKernelImageForDevice:
        return DCD_UNSUPPORTED;
    default: /* faults, ECC errors, a lost MPS server, and whatever a newer driver adds */
        return DCD_DEVICE_ERROR;
    }
}

const char *cuda_status_text(gpu_status status) { return cudaGetErrorString((cudaError_t)status); }

dcd_code cuda_driver_function(const char *name, void **function, dcd_error *error) {
    enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
    TRY(cuda_check(
        cudaGetDriverEntryPointByVersion(name, function, 12000, cudaEnableDefault, &found), name,
        error));
    if (found == cudaDriverEntryPointSuccess) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "the CUDA driver has no %s", name);
}
