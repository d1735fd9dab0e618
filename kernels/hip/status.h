/* HIP's status codes as dcd_errors. */
#ifndef DECODED_KERNELS_HIP_STATUS_H
#define DECODED_KERNELS_HIP_STATUS_H

#include "kernels/gpu/runtime.h"

#include <hip/hip_runtime_api.h>

/* Every call's result passes through this. ROCm 7 keeps a failure as the thread's last error, where
 * a program that has loaded the back end would take it for one of its own. */
static inline hipError_t cleared(hipError_t status) {
    if (status != hipSuccess && status != hipErrorNotReady) hipGetLastError();
    return status;
}

dcd_code hip_status_code(gpu_status status);
const char *hip_status_text(gpu_status status);

#endif
