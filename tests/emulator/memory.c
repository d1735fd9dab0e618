/* Memory. What can be shared is a memfd of a name of its own, which stands for a dma-buf. Scratch
 * memory comes from malloc at its exact size, so that ASan guards it. */
#include "tests/emulator/emulator.h"

#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define MEMORY_NAME "emulated-gpu"

enum { PAGE = 4096, SCRATCH_ALIGNMENT = 256, FIRST_BY_VALUE = ROCM_VERSION(7, 1, 0) };

static int new_memory(size_t size) {
    const int fd = size <= emulated.memory_bytes ? memfd_create(MEMORY_NAME, MFD_CLOEXEC) : -1;
    if (fd < 0 || ftruncate(fd, (off_t)size) == 0) return fd;
    close(fd);
    return -1;
}

static bool is_gpu_memory(int fd) {
    char path[64], target[64] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, MEMORY_NAME);
}

/* ---- ROCm's table of allocation handles, which some of its calls use without its lock ---- */

typedef enum table_use { WITH_LOCK = 1, WITHOUT_LOCK = 1 << 16 } table_use;

/* The pause is for another thread to come in, if nothing keeps it out. */
static void use_table(table_use use, const char *call) {
    static atomic_int users;
    const int others = atomic_fetch_add(&users, use);
    if (others >= WITHOUT_LOCK || (others > 0 && use == WITHOUT_LOCK)) {
        fprintf(stderr, "emulator: %s races with another thread for the table of handles\n", call);
        abort();
    }
    usleep(1);
    atomic_fetch_sub(&users, use);
}

/* ---- Virtual memory ---- */

struct ihipMemGenericAllocationHandle {
    int fd;
};

static hipError_t new_handle(int fd, hipMemGenericAllocationHandle_t *handle) {
    *handle = fd < 0 ? NULL : malloc(sizeof **handle);
    if (*handle) (*handle)->fd = fd;
    return *handle ? hipSuccess : emulator_fail(hipErrorOutOfMemory);
}

hipError_t hipMemGetAllocationGranularity(size_t *granularity, const hipMemAllocationProp *prop,
                                          hipMemAllocationGranularity_flags option) {
    *granularity = PAGE;
    return hipSuccess;
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *handle, size_t size,
                        const hipMemAllocationProp *prop, unsigned long long flags) {
    use_table(WITH_LOCK, __func__);
    if (size == 0 || size % PAGE || prop->type != hipMemAllocationTypePinned ||
        prop->location.type != hipMemLocationTypeDevice)
        return emulator_fail(hipErrorInvalidValue);
    return new_handle(new_memory(size), handle);
}

hipError_t hipMemExportToShareableHandle(void *shareableHandle,
                                         hipMemGenericAllocationHandle_t handle,
                                         hipMemAllocationHandleType handleType,
                                         unsigned long long flags) {
    use_table(WITHOUT_LOCK, __func__);
    if (emulated.old_driver) return emulator_fail(hipErrorNotSupported);
    const int fd = *(int *)shareableHandle = dup(handle->fd);
    return fd < 0 ? emulator_fail(hipErrorInvalidValue) : hipSuccess;
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *handle, void *osHandle,
                                           hipMemAllocationHandleType shHandleType) {
    use_table(WITHOUT_LOCK, __func__);
    if (emulated.old_driver) return emulator_fail(hipErrorNotSupported);
    int fd = (int)(uintptr_t)osHandle;
    if (emulated.rocm < FIRST_BY_VALUE) memcpy(&fd, osHandle, sizeof fd);
    if (shHandleType != hipMemHandleTypePosixFileDescriptor || !is_gpu_memory(fd))
        return emulator_fail(hipErrorInvalidValue);
    return new_handle(dup(fd), handle);
}

hipError_t hipMemGetAllocationPropertiesFromHandle(hipMemAllocationProp *prop,
                                                   hipMemGenericAllocationHandle_t handle) {
    use_table(WITHOUT_LOCK, __func__);
    *prop = (hipMemAllocationProp){.type = hipMemAllocationTypePinned,
                                   .location = {hipMemLocationTypeDevice, 0}};
    return hipSuccess;
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
    use_table(WITH_LOCK, __func__);
    close(handle->fd);
    free(handle);
    return hipSuccess;
}

static void *map_nothing(void *address, size_t size) {
    return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0),
                -1, 0);
}

hipError_t hipMemAddressReserve(void **ptr, size_t size, size_t alignment, void *addr,
                                unsigned long long flags) {
    *ptr = map_nothing(NULL, size);
    return *ptr == MAP_FAILED ? emulator_fail(hipErrorOutOfMemory) : hipSuccess;
}

hipError_t hipMemAddressFree(void *devPtr, size_t size) {
    return munmap(devPtr, size) == 0 ? hipSuccess : emulator_fail(hipErrorInvalidValue);
}

/* Like ROCm's, this does not compare the size with the allocation's. */
hipError_t hipMemMap(void *ptr, size_t size, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) {
    use_table(WITH_LOCK, __func__);
    const void *mapped = mmap(ptr, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle->fd, 0);
    return mapped == ptr ? hipSuccess : emulator_fail(hipErrorInvalidValue);
}

hipError_t hipMemSetAccess(void *ptr, size_t size, const hipMemAccessDesc *desc, size_t count) {
    const bool writable = desc->flags == hipMemAccessFlagsProtReadWrite;
    if (count != 1 || desc->location.type != hipMemLocationTypeDevice || desc->location.id != 0 ||
        (!writable && desc->flags != hipMemAccessFlagsProtRead) ||
        mprotect(ptr, size, PROT_READ | (writable ? PROT_WRITE : 0)) != 0)
        return emulator_fail(hipErrorInvalidValue);
    return hipSuccess;
}

hipError_t hipMemUnmap(void *ptr, size_t size) {
    use_table(WITH_LOCK, __func__);
    return map_nothing(ptr, size) == ptr ? hipSuccess : emulator_fail(hipErrorInvalidValue);
}

/* ---- Plain allocations, and their IPC handles ---- */

typedef struct allocation {
    char *base;
    size_t size;
    int fd;
    struct allocation *next;
} allocation;

typedef struct ipc_handle {
    pid_t owner;
    int fd;
} ipc_handle;

static allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

/* Takes the descriptor. */
static hipError_t add_allocation(int fd, void **base) {
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0) return emulator_fail(hipErrorOutOfMemory);
    const size_t size = (size_t)status.st_size;
    allocation *a = malloc(sizeof *a);
    *base = a ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (!a || *base == MAP_FAILED) {
        free(a);
        close(fd);
        return emulator_fail(hipErrorOutOfMemory);
    }
    *a = (allocation){*base, size, fd, NULL};
    pthread_mutex_lock(&allocations_lock);
    LL_PREPEND(allocations, a);
    pthread_mutex_unlock(&allocations_lock);
    return hipSuccess;
}

static allocation *find_allocation(const char *address, bool remove) {
    pthread_mutex_lock(&allocations_lock);
    allocation **link = &allocations;
    while (*link && (address < (*link)->base || address >= (*link)->base + (*link)->size))
        link = &(*link)->next;
    allocation *found = *link;
    if (found && remove) *link = found->next;
    pthread_mutex_unlock(&allocations_lock);
    return found;
}

hipError_t hipMalloc(void **ptr, size_t size) { return add_allocation(new_memory(size), ptr); }

hipError_t hipFree(void *ptr) {
    allocation *a = find_allocation(ptr, true);
    if (!a) return emulator_fail(hipErrorInvalidValue);
    munmap(a->base, a->size);
    close(a->fd);
    free(a);
    return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *pbase, size_t *psize, hipDeviceptr_t dptr) {
    const allocation *a = find_allocation(dptr, false);
    if (!a) return emulator_fail(hipErrorNotFound);
    *pbase = a->base;
    *psize = a->size;
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute attribute, hipDeviceptr_t ptr) {
    if (attribute != HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !find_allocation(ptr, false))
        return emulator_fail(hipErrorInvalidValue);
    *(int *)data = 0;
    return hipSuccess;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *devPtr) {
    const allocation *a = find_allocation(devPtr, false);
    if (!a) return emulator_fail(hipErrorInvalidValue);
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &(ipc_handle){getpid(), a->fd}, sizeof(ipc_handle));
    return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void **devPtr, hipIpcMemHandle_t handle, unsigned int flags) {
    ipc_handle named;
    memcpy(&named, &handle, sizeof named);
    if (flags != hipIpcMemLazyEnablePeerAccess || named.owner <= 0)
        return emulator_fail(hipErrorInvalidValue);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", named.owner, named.fd);
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    if (is_gpu_memory(fd)) return add_allocation(fd, devPtr);
    if (fd >= 0) close(fd);
    return emulator_fail(hipErrorInvalidDevicePointer);
}

hipError_t hipIpcCloseMemHandle(void *devPtr) { return hipFree(devPtr); }

/* ---- Host memory and pools ---- */

hipError_t hipHostRegister(void *hostPtr, size_t sizeBytes, unsigned int flags) {
    return flags & hipHostRegisterMapped ? hipSuccess : emulator_fail(hipErrorInvalidValue);
}

hipError_t hipHostGetDevicePointer(void **devPtr, void *hstPtr, unsigned int flags) {
    *devPtr = hstPtr;
    return hipSuccess;
}

hipError_t hipHostUnregister(void *hostPtr) { return hipSuccess; }

hipError_t hipMemPoolCreate(hipMemPool_t *mem_pool, const hipMemPoolProps *pool_props) {
    *mem_pool = (hipMemPool_t)&emulated;
    return pool_props->allocType == hipMemAllocationTypePinned
               ? hipSuccess
               : emulator_fail(hipErrorInvalidValue);
}

hipError_t hipMemPoolSetAttribute(hipMemPool_t mem_pool, hipMemPoolAttr attr, void *value) {
    return hipSuccess;
}

hipError_t hipMallocFromPoolAsync(void **dev_ptr, size_t size, hipMemPool_t mem_pool,
                                  hipStream_t stream) {
    use_table(WITH_LOCK, __func__);
    if (size > emulated.memory_bytes || posix_memalign(dev_ptr, SCRATCH_ALIGNMENT, size) != 0)
        return emulator_fail(hipErrorOutOfMemory);
    memset(*dev_ptr, 0xFF, size);
    return hipSuccess;
}

hipError_t hipFreeAsync(void *dev_ptr, hipStream_t stream) {
    use_table(WITH_LOCK, __func__);
    free(dev_ptr);
    return hipSuccess;
}
