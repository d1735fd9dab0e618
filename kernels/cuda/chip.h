/* The NVIDIA chips that there are kernels for, and what a plan may use on each. */
#ifndef DECODED_KERNELS_CUDA_CHIP_H
#define DECODED_KERNELS_CUDA_CHIP_H

#include <stdbool.h>

enum { LEAST_SHARED_BYTES = 99 << 10 }; /* that a block can have, on any of them */

/* One of the build's DECODED_CUDA_TARGETS. Chips are named by their compute capability. */
typedef struct cuda_target {
    int chip; /* that runs the code */
    int form; /* the chip that it was compiled as: another one only to test that one's code */
    bool bulk_copies, wgmma; /* as in target.cuh */
} cuda_target;

#ifdef __cplusplus
extern "C" {
#endif

extern cuda_target cuda_chip; /* of the open device; filled by cuda_start */

#ifdef __cplusplus
}
#endif
#endif
