/* Device memory that is a descriptor: the functions of the same names in kernels/gpu/runtime.h. */
#ifndef DECODED_KERNELS_HIP_ALLOCATION_H
#define DECODED_KERNELS_HIP_ALLOCATION_H

#include "kernels/gpu/runtime.h"

gpu_status hip_allocation_unit(int ordinal, uint64_t *bytes);
gpu_status hip_allocation_create(int ordinal, uint64_t size, gpu_allocation *allocation);
gpu_status hip_allocation_export(gpu_allocation allocation, int *fd);
gpu_status hip_allocation_import(int fd, gpu_allocation *allocation);
gpu_status hip_allocation_device(gpu_allocation allocation, int *ordinal);
gpu_status hip_allocation_release(gpu_allocation allocation);
gpu_status hip_allocation_map(char *address, uint64_t size, gpu_allocation allocation);

#endif
