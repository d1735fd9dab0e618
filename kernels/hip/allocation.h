/* The calls that use ROCm's allocation handles. kernels/gpu/runtime.h has their meaning. */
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
gpu_status hip_allocation_unmap(char *address, uint64_t size);
gpu_status hip_pool_alloc(gpu_pool *pool, backend_stream *stream, uint64_t bytes, void **memory);
gpu_status hip_pool_free(backend_stream *stream, void *memory);

#endif
