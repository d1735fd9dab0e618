/* hipMemMap reports success whatever size it is given, so an allocation here carries its own. An
 * imported one has that of its descriptor, a dma-buf, which tells it to lseek. */
#include "kernels/hip/allocation.h"
#include "kernels/hip/status.h"
#include "proto/wire/hip_descriptor.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#if HIP_VERSION_MAJOR < 7
#define requestedHandleTypes requestedHandleType
#endif

typedef struct sized_handle {
    hipMemGenericAllocationHandle_t handle;
    uint64_t size;
} sized_handle;

/* ROCm keeps its allocation handles, those of pools too, in one table. Export, import and the query
 * of properties use it without ROCm's lock, so each runs alone. The other calls may run together,
 * and glibc lets them pass one that waits to be alone, so a launch never waits for an unmap. */
static pthread_rwlock_t handle_table = PTHREAD_RWLOCK_INITIALIZER;

static hipError_t leave_table(hipError_t status) {
    pthread_rwlock_unlock(&handle_table);
    return cleared(status);
}

#define ALONE(call) (pthread_rwlock_wrlock(&handle_table), leave_table(call))
#define TOGETHER(call) (pthread_rwlock_rdlock(&handle_table), leave_table(call))

static sized_handle *unwrap(gpu_allocation allocation) {
    return (sized_handle *)(uintptr_t)allocation;
}

static gpu_status wrap(hipMemGenericAllocationHandle_t handle, uint64_t size,
                       gpu_allocation *allocation) {
    sized_handle *wrapped = malloc(sizeof *wrapped);
    if (!wrapped) {
        TOGETHER(hipMemRelease(handle));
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
    const hipError_t status = TOGETHER(hipMemCreate(&handle, size, &properties, 0));
    if (status != hipSuccess) return status;
    return wrap(handle, size, allocation);
}

gpu_status hip_allocation_export(gpu_allocation allocation, int *fd) {
    return ALONE(hipMemExportToShareableHandle(fd, unwrap(allocation)->handle,
                                               hipMemHandleTypePosixFileDescriptor, 0));
}

gpu_status hip_allocation_import(int fd, gpu_allocation *allocation) {
    hip_descriptor argument;
    if (!hip_descriptor_open(fd, &argument)) return hipErrorOutOfMemory;
    hipMemGenericAllocationHandle_t handle = NULL;
    const hipError_t status = ALONE(hipMemImportFromShareableHandle(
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
        ALONE(hipMemGetAllocationPropertiesFromHandle(&properties, unwrap(allocation)->handle));
    *ordinal = properties.location.type == hipMemLocationTypeDevice ? properties.location.id : -1;
    return status;
}

gpu_status hip_allocation_release(gpu_allocation allocation) {
    const hipError_t status = TOGETHER(hipMemRelease(unwrap(allocation)->handle));
    free(unwrap(allocation));
    return status;
}

gpu_status hip_allocation_map(char *address, uint64_t size, gpu_allocation allocation) {
    if (size > unwrap(allocation)->size) return hipErrorInvalidValue;
    return TOGETHER(hipMemMap(address, size, 0, unwrap(allocation)->handle, 0));
}

gpu_status hip_allocation_unmap(char *address, uint64_t size) {
    return TOGETHER(hipMemUnmap(address, size));
}

gpu_status hip_pool_alloc(gpu_pool *pool, backend_stream *stream, uint64_t bytes, void **memory) {
    return TOGETHER(hipMallocFromPoolAsync(memory, bytes, (hipMemPool_t)pool, (hipStream_t)stream));
}

gpu_status hip_pool_free(backend_stream *stream, void *memory) {
    return TOGETHER(hipFreeAsync(memory, (hipStream_t)stream));
}
