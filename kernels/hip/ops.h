/* Between the HIP back end's kernels, which see no header of ROCm, and its host code, which does.
 */
#ifndef DECODED_KERNELS_HIP_OPS_H
#define DECODED_KERNELS_HIP_OPS_H

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct hip_grid {
    unsigned blocks_x, blocks_y, threads;
    size_t shared_bytes;
} hip_grid;

/* Loads the kernel's code on the current device, so that no launch has to. */
dcd_code hip_load_kernel(const void *kernel, dcd_error *error);
/* `arguments` holds the address of each argument. */
dcd_code hip_launch_kernel(const void *kernel, hip_grid grid, void **arguments,
                           backend_stream *stream, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
