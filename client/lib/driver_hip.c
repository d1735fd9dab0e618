/* ROCm's HIP runtime, through dlopen. The few types and constants needed are the same in ROCm 6 and
 * 7, so they are declared here and the library builds without ROCm. */
#include "client/lib/driver.h"
#include "proto/drivers/hip_library.h"
#include "proto/drivers/loading.h"
#include "proto/wire/hip_descriptor.h"

#include <stdio.h>

typedef struct hip_access {
    int location_type, device, flags;
} hip_access;

enum {
    HIP_HANDLE_IS_FD = 1,
    HIP_LOCATION_DEVICE = 1,
    HIP_ACCESS_READ = 1,
    HIP_ACCESS_READ_WRITE = 3,
    HIP_REGISTER_PORTABLE_AND_MAPPED = 3,
    HIP_WAIT_UNTIL_EQUAL = 1,
    HIP_CAPTURE_RELAXED = 2,
    HIP_POINTER_DEVICE = 9,
    HIP_OUT_OF_MEMORY = 2,
    HIP_NOT_SUPPORTED = 801,
    HIP_UUID_DIGITS = 16,
};

/* X(name, parameters) */
#define HIP_FUNCTIONS(X)                                                                           \
    X(hipGetLastError, (void))                                                                     \
    X(hipRuntimeGetVersion, (int *))                                                               \
    X(hipGetDeviceCount, (int *))                                                                  \
    X(hipDeviceGetUuid, (char *, int))                                                             \
    X(hipGetDevice, (int *))                                                                       \
    X(hipSetDevice, (int))                                                                         \
    X(hipMemImportFromShareableHandle, (void **, void *, int))                                     \
    X(hipMemRelease, (void *))                                                                     \
    X(hipMemAddressReserve, (void **, size_t, size_t, void *, unsigned long long))                 \
    X(hipMemAddressFree, (void *, size_t))                                                         \
    X(hipMemMap, (void *, size_t, size_t, void *, unsigned long long))                             \
    X(hipMemUnmap, (void *, size_t))                                                               \
    X(hipMemSetAccess, (void *, size_t, const hip_access *, size_t))                               \
    X(hipMemGetAddressRange, (char **, size_t *, const void *))                                    \
    X(hipPointerGetAttribute, (void *, int, const void *))                                         \
    X(hipIpcGetMemHandle, (char *, void *))                                                        \
    X(hipHostRegister, (void *, size_t, unsigned))                                                 \
    X(hipHostUnregister, (void *))                                                                 \
    X(hipHostGetDevicePointer, (void **, void *, unsigned))                                        \
    X(hipThreadExchangeStreamCaptureMode, (int *))                                                 \
    X(hipStreamIsCapturing, (void *, int *))                                                       \
    X(hipStreamWriteValue32, (void *, void *, uint32_t, unsigned))                                 \
    X(hipStreamWaitValue32, (void *, void *, uint32_t, unsigned, uint32_t))

static struct {
    const char *(*hipGetErrorString)(int);
#define X(name, parameters) int(*name) parameters;
    HIP_FUNCTIONS(X)
#undef X
} hip;

/* ROCm 7 keeps a failure as the thread's last error, which PyTorch's next launch would raise. */
static int cleared(int status) {
    if (status != 0) hip.hipGetLastError();
    return status;
}

#define HIP(name, ...) cleared(hip.name(__VA_ARGS__))

static dcd_code check(int status, const char *what, dcd_error *error) {
    if (status == 0) return DCD_OK;
    const dcd_code code = status == HIP_OUT_OF_MEMORY   ? DCD_OUT_OF_MEMORY
                          : status == HIP_NOT_SUPPORTED ? DCD_UNSUPPORTED
                                                        : DCD_DEVICE_ERROR;
    return fail(error, code, "%s: %s", what, hip.hipGetErrorString(status));
}

#define CALL(name, ...) check(HIP(name, __VA_ARGS__), #name, error)

static dcd_code load_functions(dcd_error *error) {
#define X(name, parameters) {#name, &hip.name},
    static const driver_symbol symbols[] = {X(hipGetErrorString, ) HIP_FUNCTIONS(X)};
#undef X
    return driver_look_up(hip_library_open(), "HIP", symbols, COUNT_OF(symbols), error);
}

/* Makes the daemon's GPU the thread's device. hipSetDevice(*previous) undoes that. */
static dcd_code enter(const char *uuid, int *device, int *previous, dcd_error *error) {
    static driver_loading loading = {.load = load_functions, .lock = PTHREAD_MUTEX_INITIALIZER};
    TRY(driver_load_once(&loading, error));
    int count = 0;
    HIP(hipGetDeviceCount, &count);
    for (*device = 0; *device < count; ++*device) {
        char text[sizeof "GPU-" + HIP_UUID_DIGITS] = "GPU-";
        TRY(CALL(hipDeviceGetUuid, text + strlen(text), *device));
        if (strcmp(text, uuid) != 0) continue;
        TRY(CALL(hipGetDevice, previous));
        return CALL(hipSetDevice, *device);
    }
    return fail(error, DCD_NO_DEVICE,
                "this process cannot see the daemon's GPU, %s; check HIP_VISIBLE_DEVICES", uuid);
}

static dcd_code import(int fd, void **allocation, dcd_error *error) {
    int version = 0;
    TRY(CALL(hipRuntimeGetVersion, &version));
    if (version < FIRST_HIP_WITH_DESCRIPTORS)
        return fail(error, DCD_UNSUPPORTED,
                    "this process's ROCm would never free a device buffer that it maps: use 6.4.2 "
                    "or later");
    hip_descriptor argument;
    if (!hip_descriptor_open(fd, &argument)) return fail_errno(error, "reserving addresses");
    const dcd_code code =
        CALL(hipMemImportFromShareableHandle, allocation, argument.either_way, HIP_HANDLE_IS_FD);
    hip_descriptor_close(&argument);
    return code;
}

/* ROCm imports into its table of handles without its own lock, so clients take turns. */
static pthread_mutex_t handle_table = PTHREAD_MUTEX_INITIALIZER;

static void displace(const gpu_view *view) {
    HIP(hipMemUnmap, view->address, view->size);
    HIP(hipMemAddressFree, view->address, view->size);
}

static void unmap(const gpu_view *view) {
    pthread_mutex_lock(&handle_table);
    displace(view);
    pthread_mutex_unlock(&handle_table);
}

static dcd_code place(void *allocation, const hip_access *access, gpu_view *view,
                      dcd_error *error) {
    TRY(CALL(hipMemAddressReserve, &view->address, view->size, 0, NULL, 0));
    dcd_code code = CALL(hipMemMap, view->address, view->size, 0, allocation, 0);
    if (code != DCD_OK) {
        HIP(hipMemAddressFree, view->address, view->size);
        return code;
    }
    code = CALL(hipMemSetAccess, view->address, view->size, access, 1);
    if (code != DCD_OK) displace(view);
    return code;
}

static dcd_code map(const char *uuid, int fd, size_t size, bool writable, gpu_view *view,
                    dcd_error *error) {
    hip_access access = {HIP_LOCATION_DEVICE, 0,
                         writable ? HIP_ACCESS_READ_WRITE : HIP_ACCESS_READ};
    int previous = 0;
    void *allocation = NULL;
    TRY(enter(uuid, &access.device, &previous, error));
    view->size = size;
    pthread_mutex_lock(&handle_table);
    dcd_code code = import(fd, &allocation, error);
    if (code == DCD_OK) {
        code = place(allocation, &access, view, error);
        HIP(hipMemRelease, allocation); /* the mapping keeps it */
    }
    pthread_mutex_unlock(&handle_table);
    HIP(hipSetDevice, previous);
    return code;
}

static dcd_code find_allocation(int device, const char *address, uint64_t size,
                                char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset,
                                dcd_error *error) {
    char *base = NULL;
    size_t extent = 0;
    int owner = -1;
    if (HIP(hipPointerGetAttribute, &owner, HIP_POINTER_DEVICE, address) != 0 || owner != device ||
        HIP(hipMemGetAddressRange, &base, &extent, address) != 0)
        return fail(error, DCD_BAD_ARGUMENT, "%p is not memory of the daemon's GPU", address);
    *offset = (uint64_t)(address - base);
    if (size > extent - *offset)
        return fail(error, DCD_BAD_ARGUMENT, "%llu bytes from %p leave their allocation",
                    (unsigned long long)size, address);
    if (HIP(hipIpcGetMemHandle, handle, base) == 0) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED,
                "the memory at %p has no IPC handle: hipMalloc did not allocate it, or "
                "HSA_ENABLE_IPC_MODE_LEGACY does not suit the driver. Allocate the tensor from the "
                "daemon instead",
                address);
}

static dcd_code ipc_handle(const char *uuid, const void *pointer, uint64_t size,
                           char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset, dcd_error *error) {
    int device = 0, previous = 0;
    TRY(enter(uuid, &device, &previous, error));
    const dcd_code code = find_allocation(device, pointer, size, handle, offset, error);
    HIP(hipSetDevice, previous);
    return code;
}

static dcd_code pin(const char *uuid, void *page, size_t size, gpu_view *view, dcd_error *error) {
    int device = 0, previous = 0, capture_mode = HIP_CAPTURE_RELAXED;
    TRY(enter(uuid, &device, &previous, error));
    view->size = size;
    HIP(hipThreadExchangeStreamCaptureMode, &capture_mode);
    dcd_code code = CALL(hipHostRegister, page, size, HIP_REGISTER_PORTABLE_AND_MAPPED);
    if (code == DCD_OK) {
        code = CALL(hipHostGetDevicePointer, &view->address, page, 0);
        if (code != DCD_OK) HIP(hipHostUnregister, page);
    }
    HIP(hipThreadExchangeStreamCaptureMode, &capture_mode);
    HIP(hipSetDevice, previous);
    return code;
}

static void unpin(void *page, const gpu_view *view) {
    (void)view;
    HIP(hipHostUnregister, page);
}

/* On a stream that is capturing, ROCm would run these at once and record none. */
static dcd_code ring(const gpu_view *view, const word_store *stores, int count, void *stream,
                     dcd_error *error) {
    int capturing = 0;
    TRY(CALL(hipStreamIsCapturing, stream, &capturing));
    if (capturing)
        return fail(error, DCD_UNSUPPORTED,
                    "HIP cannot capture hipStreamWaitValue32: ring the doorbell between graphs");
    for (const word_store *store = stores; store < stores + count; store++)
        TRY(CALL(hipStreamWriteValue32, stream, (char *)view->address + store->offset, store->value,
                 0));
    return CALL(hipStreamWaitValue32, stream, view->address, 0, HIP_WAIT_UNTIL_EQUAL, UINT32_MAX);
}

const gpu_driver hip_driver = {map, unmap, ipc_handle, pin, unpin, ring};
