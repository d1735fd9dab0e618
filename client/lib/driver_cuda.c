/* The CUDA driver, through dlopen. Its ABI is stable, so the few types and constants needed are
 * declared here and the library builds without the toolkit. */
#include "client/lib/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

typedef unsigned long long device_address, allocation_handle;
typedef struct access_rule {
    int location_type, device, protection;
} access_rule;
typedef struct memory_op {
    int operation;
    device_address address;
    uint64_t value;
    unsigned flags;
    uint64_t reserved[2];
} memory_op;

enum {
    CU_HANDLE_IS_FD = 1,
    CU_LOCATION_DEVICE = 1,
    CU_PROTECT_READ = 1,
    CU_PROTECT_READ_WRITE = 3,
    CU_REGISTER_PORTABLE_AND_MAPPED = 3,
    CU_WAIT_VALUE_32 = 1,
    CU_WRITE_VALUE_32 = 2,
    CU_WAIT_UNTIL_EQUAL = 1,
    CU_CAPTURE_RELAXED = 2,
    CU_POINTER_DEVICE = 9,
    CU_OUT_OF_MEMORY = 2,
    UUID_BYTES = 16,
};

/* X(name, the symbol's version suffix, parameters) */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, "", (unsigned))                                                                      \
    X(cuGetErrorString, "", (int, const char **))                                                  \
    X(cuDeviceGetCount, "", (int *))                                                               \
    X(cuDeviceGetUuid, "_v2", (unsigned char *, int))                                              \
    X(cuDevicePrimaryCtxRetain, "", (void **, int))                                                \
    X(cuCtxGetCurrent, "", (void **))                                                              \
    X(cuCtxGetDevice, "", (int *))                                                                 \
    X(cuCtxPushCurrent, "_v2", (void *))                                                           \
    X(cuCtxPopCurrent, "_v2", (void **))                                                           \
    X(cuMemImportFromShareableHandle, "", (allocation_handle *, void *, int))                      \
    X(cuMemRelease, "", (allocation_handle))                                                       \
    X(cuMemAddressReserve, "", (device_address *, size_t, size_t, device_address, uint64_t))       \
    X(cuMemAddressFree, "", (device_address, size_t))                                              \
    X(cuMemMap, "", (device_address, size_t, size_t, allocation_handle, uint64_t))                 \
    X(cuMemUnmap, "", (device_address, size_t))                                                    \
    X(cuMemSetAccess, "", (device_address, size_t, const access_rule *, size_t))                   \
    X(cuMemGetAddressRange, "_v2", (device_address *, size_t *, device_address))                   \
    X(cuPointerGetAttribute, "", (void *, int, device_address))                                    \
    X(cuIpcGetMemHandle, "", (char *, device_address))                                             \
    X(cuMemHostRegister, "_v2", (void *, size_t, unsigned))                                        \
    X(cuMemHostUnregister, "", (void *))                                                           \
    X(cuMemHostGetDevicePointer, "_v2", (device_address *, void *, unsigned))                      \
    X(cuThreadExchangeStreamCaptureMode, "", (int *))                                              \
    X(cuStreamBatchMemOp, "_v2", (void *, unsigned, memory_op *, unsigned))

static struct {
#define X(name, suffix, parameters) int(*name) parameters;
    CUDA_FUNCTIONS(X)
#undef X
} cuda;

static dcd_code check(int status, const char *what, dcd_error *error) {
    if (status == 0) return DCD_OK;
    const char *reason = NULL;
    cuda.cuGetErrorString(status, &reason);
    const dcd_code code = status == CU_OUT_OF_MEMORY ? DCD_OUT_OF_MEMORY : DCD_DEVICE_ERROR;
    return fail(error, code, "%s: %s", what, reason ? reason : "unknown CUDA error");
}

#define CALL(name, ...) check(cuda.name(__VA_ARGS__), #name, error)

static dcd_code load_functions(dcd_error *error) {
#define X(name, suffix, parameters) {#name suffix, &cuda.name},
    static const driver_symbol symbols[] = {CUDA_FUNCTIONS(X)};
#undef X
    TRY(driver_look_up(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL), "CUDA", symbols,
                       COUNT_OF(symbols), error));
    return CALL(cuInit, 0);
}

static dcd_code load(dcd_error *error) {
    static driver_loading loading = {.load = load_functions, .lock = PTHREAD_MUTEX_INITIALIZER};
    return driver_load_once(&loading, error);
}

static bool uuid_matches(const char *text, const unsigned char bytes[UUID_BYTES]) {
    text = strchrnul(text, '-');
    for (int i = 0; i < UUID_BYTES; i++, text += 2) {
        char digits[3];
        snprintf(digits, sizeof digits, "%02x", bytes[i]);
        if (*text == '-') text++;
        if (strncmp(text, digits, 2) != 0) return false;
    }
    return true;
}

static dcd_code find_device(const char *uuid, int *device, dcd_error *error) {
    int count = 0;
    TRY(load(error));
    TRY(CALL(cuDeviceGetCount, &count));
    for (*device = 0; *device < count; ++*device) {
        unsigned char bytes[UUID_BYTES];
        TRY(CALL(cuDeviceGetUuid, bytes, *device));
        if (!uuid[0] || uuid_matches(uuid, bytes)) return DCD_OK;
    }
    return fail(error, DCD_NO_DEVICE,
                "this process cannot see the daemon's GPU, %s; check CUDA_VISIBLE_DEVICES", uuid);
}

/* Pushes the thread's own context if that is on `device`, or else the device's primary one, which
 * is then kept for good, as the CUDA runtime keeps it. */
static dcd_code enter(int device, void **context, dcd_error *error) {
    int current = -1;
    TRY(CALL(cuCtxGetCurrent, context));
    if (*context) TRY(CALL(cuCtxGetDevice, &current));
    if (current != device) TRY(CALL(cuDevicePrimaryCtxRetain, context, device));
    return CALL(cuCtxPushCurrent, *context);
}

static void leave(void) {
    void *context;
    cuda.cuCtxPopCurrent(&context);
}

static void *as_pointer(device_address address) { return (void *)(uintptr_t)address; }

static dcd_code place(allocation_handle allocation, const access_rule *access, gpu_view *view,
                      dcd_error *error) {
    device_address address = 0;
    TRY(CALL(cuMemAddressReserve, &address, view->size, 0, 0, 0));
    dcd_code code = CALL(cuMemMap, address, view->size, 0, allocation, 0);
    if (code == DCD_OK) {
        code = CALL(cuMemSetAccess, address, view->size, access, 1);
        if (code != DCD_OK) cuda.cuMemUnmap(address, view->size);
    }
    if (code != DCD_OK) cuda.cuMemAddressFree(address, view->size);
    view->address = as_pointer(address);
    return code;
}

static dcd_code map(const char *uuid, int fd, size_t size, bool writable, gpu_view *view,
                    dcd_error *error) {
    access_rule access = {CU_LOCATION_DEVICE, 0,
                          writable ? CU_PROTECT_READ_WRITE : CU_PROTECT_READ};
    TRY(find_device(uuid, &access.device, error));
    TRY(enter(access.device, &view->context, error));
    view->size = size;
    allocation_handle allocation = 0;
    dcd_code code = CALL(cuMemImportFromShareableHandle, &allocation,
                         as_pointer((device_address)fd), CU_HANDLE_IS_FD);
    if (code == DCD_OK) {
        code = place(allocation, &access, view, error);
        cuda.cuMemRelease(allocation); /* the mapping keeps it */
    }
    leave();
    return code;
}

static void unmap(const gpu_view *view) {
    const bool entered = cuda.cuCtxPushCurrent(view->context) == 0;
    cuda.cuMemUnmap((uintptr_t)view->address, view->size);
    cuda.cuMemAddressFree((uintptr_t)view->address, view->size);
    if (entered) leave();
}

static dcd_code find_allocation(int device, device_address address, uint64_t size,
                                char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset,
                                dcd_error *error) {
    device_address base = 0;
    size_t extent = 0;
    int owner = -1;
    if (cuda.cuPointerGetAttribute(&owner, CU_POINTER_DEVICE, address) != 0 || owner != device ||
        cuda.cuMemGetAddressRange(&base, &extent, address) != 0)
        return fail(error, DCD_BAD_ARGUMENT, "%#llx is not memory of the daemon's GPU", address);
    if (cuda.cuIpcGetMemHandle(handle, base) != 0)
        return fail(error, DCD_UNSUPPORTED,
                    "the memory at %#llx has no IPC handle, since cudaMalloc did not allocate it. "
                    "In PyTorch, turn off expandable_segments and cudaMallocAsync; or allocate "
                    "the tensor from the daemon",
                    address);
    *offset = address - base;
    if (size > extent - *offset)
        return fail(error, DCD_BAD_ARGUMENT, "%llu bytes from %#llx leave their allocation",
                    (unsigned long long)size, address);
    return DCD_OK;
}

static dcd_code ipc_handle(const char *uuid, const void *pointer, uint64_t size,
                           char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset, dcd_error *error) {
    int device = 0;
    void *context = NULL;
    TRY(find_device(uuid, &device, error));
    TRY(enter(device, &context, error));
    const dcd_code code = find_allocation(device, (uintptr_t)pointer, size, handle, offset, error);
    leave();
    return code;
}

static dcd_code register_page(void *page, gpu_view *view, dcd_error *error) {
    device_address address = 0;
    TRY(CALL(cuMemHostRegister, page, view->size, CU_REGISTER_PORTABLE_AND_MAPPED));
    const dcd_code code = CALL(cuMemHostGetDevicePointer, &address, page, 0);
    if (code != DCD_OK) cuda.cuMemHostUnregister(page);
    view->address = as_pointer(address);
    return code;
}

/* A stream on any GPU can ring, so the thread's own context comes first. */
static dcd_code pin(const char *uuid, void *page, size_t size, gpu_view *view, dcd_error *error) {
    int device = 0, capture_mode = CU_CAPTURE_RELAXED;
    TRY(load(error));
    if (cuda.cuCtxGetDevice(&device) != 0) TRY(find_device(uuid, &device, error));
    TRY(enter(device, &view->context, error));
    view->size = size;
    cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    const dcd_code code = register_page(page, view, error);
    cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    leave();
    return code;
}

static void unpin(void *page, const gpu_view *view) {
    if (cuda.cuCtxPushCurrent(view->context) != 0) return;
    cuda.cuMemHostUnregister(page);
    leave();
}

static dcd_code ring(const gpu_view *view, const word_store *stores, int count, void *stream,
                     dcd_error *error) {
    const device_address word = (uintptr_t)view->address;
    memory_op ops[MAX_RING_STORES + 1];
    for (int i = 0; i < count; i++)
        ops[i] = (memory_op){CU_WRITE_VALUE_32, word + stores[i].offset, .value = stores[i].value};
    ops[count] = (memory_op){CU_WAIT_VALUE_32, word, .flags = CU_WAIT_UNTIL_EQUAL};
    TRY(CALL(cuCtxPushCurrent, view->context));
    const dcd_code code = CALL(cuStreamBatchMemOp, stream, (unsigned)count + 1, ops, 0);
    leave();
    return code;
}

const gpu_driver cuda_driver = {map, unmap, ipc_handle, pin, unpin, ring};
