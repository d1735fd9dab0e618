/* hipMemMap reports success whatever size it is given, so an allocation here carries its own. An
 * imported one has that of its descriptor, a dma-buf, which tells it to lseek. */
#include "kernels/hip/allocation.h"
#include "kernels/hip/status.h"
#include "proto/hip_descriptor.h"

#include <stdlib.h>
#include <unistd.h>

#if HIP_VERSION_MAJOR < 7
#define requestedHandleTypes requestedHandleType
#endif

typedef struct sized_handle {
    hipMemGenericAllocationHandle_t handle;
    uint64_t size;
} sized_handle;

static sized_handle *unwrap(gpu_allocation allocation) {
    return (sized_handle *)(uintptr_t)allocation;
}

static gpu_status wrap(hipMemGenericAllocationHandle_t handle, uint64_t size,
                       gpu_allocation *allocation) {
    sized_handle *wrapped = malloc(sizeof *wrapped);
    if (!wrapped) {
        cleared(hipMemRelease(handle));
        return hipErrorOutOfMemory;
    }
    *wrapped = (sized_handle){handle, size};
    *allocation = (uintptr_t)wrapped;
    return hipSuccess;
}

static hipMemAllocationProp slab_properties(int ordinal) {
    return (hipMemAllocationProp){.type = hipMemAllocationTypePinned,
                                  .requestedHandleTypes = hipMemHandleTypePosixFileDescriptor,
                                  .location = {hipMemLocationTypeDevice, ordinal}};
}

gpu_status hip_allocation_unit(int ordinal, uint64_t *bytes) {
    const hipMemAllocationProp properties = slab_properties(ordinal);
    return cleared(
        hipMemGetAllocationGranularity(bytes, &properties, hipMemAllocationGranularityMinimum));
}

gpu_status hip_allocation_create(int ordinal, uint64_t size, gpu_allocation *allocation) {
    const hipMemAllocationProp properties = slab_properties(ordinal);
    hipMemGenericAllocationHandle_t handle = NULL;
    const hipError_t status = cleared(hipMemCreate(&handle, size, &properties, 0));
    if (status != hipSuccess) return status;
    return wrap(handle, size, allocation);
}

gpu_status hip_allocation_export(gpu_allocation allocation, int *fd) {
    return cleared(hipMemExportToShareableHandle(fd, unwrap(allocation)->handle,
                                                 hipMemHandleTypePosixFileDescriptor, 0));
}

gpu_status hip_allocation_import(int fd, gpu_allocation *allocation) {
    hip_descriptor argument;
    if (!hip_descriptor_open(fd, &argument)) return hipErrorOutOfMemory;
    hipMemGenericAllocationHandle_t handle = NULL;
    const hipError_t status = cleared(hipMemImportFromShareableHandle(
        &handle, argument.either_way, hipMemHandleTypePosixFileDescriptor));
    hip_descriptor_close(&argument);
    if (status != hipSuccess) return status;
    const off_t size = lseek(fd, 0, SEEK_END);
    return wrap(handle, size > 0 ? (uint64_t)size : 0, allocation);
}

/* Of an imported allocation, ROCm names the current device, wherever the memory is. */
gpu_status hip_allocation_device(gpu_allocation allocation, int *ordinal) {
    hipMemAllocationProp properties = {0};
    const hipError_t status =
        cleared(hipMemGetAllocationPropertiesFromHandle(&properties, unwrap(allocation)->handle));
    *ordinal = properties.location.type == hipMemLocationTypeDevice ? properties.location.id : -1;
    return status;
}

gpu_status hip_allocation_release(gpu_allocation allocation) {
    const hipError_t status = cleared(hipMemRelease(unwrap(allocation)->handle));
    free(unwrap(allocation));
    return status;
}

gpu_status hip_allocation_map(char *address, uint64_t size, gpu_allocation allocation) {
    if (size > unwrap(allocation)->size) return hipErrorInvalidValue;
    return cleared(hipMemMap(address, size, 0, unwrap(allocation)->handle, 0));
}
