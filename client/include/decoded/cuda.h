/* For libdecoded's bindings in other languages: the few calls of NVIDIA's driver that sharing a
 * tensor takes, whichever library made it. A C program would call CUDA itself.
 *
 * They load the driver on first use, and give DCD_NO_DEVICE without one. `device` is CUDA's number
 * for a GPU, and each call acts in that GPU's primary context. */
#ifndef DECODED_CUDA_H
#define DECODED_CUDA_H

#include <decoded/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* By the "device.uuid" of dcd_info_text. */
dcd_code dcd_cuda_find_device(const char *uuid, int *device, dcd_error *error);
/* Keeps this thread's driver calls from spoiling a graph that another thread is capturing. */
dcd_code dcd_cuda_ignore_captures(dcd_error *error);

/* Of the allocation that holds `address`. The driver never gives its id to another. */
dcd_code dcd_cuda_allocation_id(int device, uint64_t address, uint64_t *id, dcd_error *error);
dcd_code dcd_cuda_allocation_range(int device, uint64_t address, uint64_t *start, uint64_t *size,
                                   dcd_error *error);

/* Waits for one stream, of which NULL is the default one, or for all of them. */
dcd_code dcd_cuda_wait_for_stream(int device, void *stream, dcd_error *error);
dcd_code dcd_cuda_wait_for_device(int device, dcd_error *error);
/* Between the host and the device, and done when it returns. */
dcd_code dcd_cuda_copy(int device, uint64_t target, uint64_t source, size_t size, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
