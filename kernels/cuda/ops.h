/* The CUDA kernel of each op.
 *
 * These also run inside other programs, on the caller's stream and current device and without the
 * back end's `open`. So they keep no state outside the plan, and `plan` does whatever a device
 * needs before a launch (prepare_kernel in launch.cuh). */
#ifndef DECODED_KERNELS_CUDA_OPS_H
#define DECODED_KERNELS_CUDA_OPS_H

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

extern const op_kernel cuda_mla_decode;
extern const op_kernel cuda_mla_append;
extern const op_kernel cuda_quantize_fp8;
extern const op_kernel cuda_gemv; /* nvfp4_gemv too */
extern const op_kernel cuda_copy;
extern const op_kernel cuda_gdn_decode;
extern const op_kernel cuda_gdn_conv;

#ifdef __cplusplus
}
#endif
#endif
