/* CUDA's status codes as dcd_errors, and the driver's functions without linking to the driver. */
#ifndef DECODED_KERNELS_CUDA_STATUS_H
#define DECODED_KERNELS_CUDA_STATUS_H

#include "kernels/gpu/runtime.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The driver's CUresult has the values of cudaError_t, so these take either. */
dcd_code cuda_status_code(gpu_status status);
const char *cuda_status_text(gpu_status status);

static inline dcd_code cuda_check(cudaError_t status, const char *what, dcd_error *error) {
    return gpu_check((gpu_status)status, what, error);
}

/* A driver function as CUDA 12.0 declares it, such as "cuTensorMapEncodeTiled". */
dcd_code cuda_driver_function(const char *name, void **function, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
