/* What the library needs of a GPU, from NVIDIA's driver. */
#include "client/lib/driver.h"
#include "proto/drivers/libcuda.h"

/* Pushes the thread's own context if that is on `device`, or else the device's primary one. */
static dcd_code enter(int device, void **context, dcd_error *error) {
    int current = -1;
    TRY(CU(cuCtxGetCurrent, context));
    if (*context) TRY(CU(cuCtxGetDevice, &current));
    if (current != device) TRY(libcuda_primary_context(device, context, error));
    return CU(cuCtxPushCurrent, *context);
}

static void leave(void) {
    void *context;
    libcuda.cuCtxPopCurrent(&context);
}

static void *as_pointer(device_address address) { return (void *)(uintptr_t)address; }

static dcd_code place(allocation_handle allocation, const access_rule *access, gpu_view *view,
                      dcd_error *error) {
    device_address address = 0;
    TRY(CU(cuMemAddressReserve, &address, view->size, 0, 0, 0));
    dcd_code code = CU(cuMemMap, address, view->size, 0, allocation, 0);
    if (code == DCD_OK) {
        code = CU(cuMemSetAccess, address, view->size, access, 1);
        if (code != DCD_OK) libcuda.cuMemUnmap(address, view->size);
    }
    if (code != DCD_OK) libcuda.cuMemAddressFree(address, view->size);
    view->address = as_pointer(address);
    return code;
}

static dcd_code map(const char *uuid, int fd, size_t size, bool writable, gpu_view *view,
                    dcd_error *error) {
    access_rule access = {CU_LOCATION_DEVICE, 0,
                          writable ? CU_PROTECT_READ_WRITE : CU_PROTECT_READ};
    TRY(libcuda_find_device(uuid, &access.device, error));
    TRY(enter(access.device, &view->context, error));
    view->size = size;
    allocation_handle allocation = 0;
    dcd_code code = CU(cuMemImportFromShareableHandle, &allocation, as_pointer((device_address)fd),
                       CU_HANDLE_IS_FD);
    if (code == DCD_OK) {
        code = place(allocation, &access, view, error);
        libcuda.cuMemRelease(allocation); /* the mapping keeps it */
    }
    leave();
    return code;
}

static void unmap(const gpu_view *view) {
    const bool entered = libcuda.cuCtxPushCurrent(view->context) == 0;
    libcuda.cuMemUnmap((uintptr_t)view->address, view->size);
    libcuda.cuMemAddressFree((uintptr_t)view->address, view->size);
    if (entered) leave();
}

static dcd_code find_allocation(int device, device_address address, uint64_t size,
                                char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset,
                                dcd_error *error) {
    device_address base = 0;
    size_t extent = 0;
    int owner = -1;
    if (libcuda.cuPointerGetAttribute(&owner, CU_POINTER_DEVICE, address) != 0 || owner != device ||
        libcuda.cuMemGetAddressRange(&base, &extent, address) != 0)
        return fail(error, DCD_BAD_ARGUMENT, "%#llx is not memory of the daemon's GPU", address);
    if (libcuda.cuIpcGetMemHandle(handle, base) != 0)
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
    TRY(libcuda_find_device(uuid, &device, error));
    TRY(enter(device, &context, error));
    const dcd_code code = find_allocation(device, (uintptr_t)pointer, size, handle, offset, error);
    leave();
    return code;
}

static dcd_code register_page(void *page, gpu_view *view, dcd_error *error) {
    device_address address = 0;
    TRY(CU(cuMemHostRegister, page, view->size, CU_REGISTER_PORTABLE_AND_MAPPED));
    const dcd_code code = CU(cuMemHostGetDevicePointer, &address, page, 0);
    if (code != DCD_OK) libcuda.cuMemHostUnregister(page);
    view->address = as_pointer(address);
    return code;
}

/* A stream on any GPU can ring, so the thread's own context comes first. */
static dcd_code pin(const char *uuid, void *page, size_t size, gpu_view *view, dcd_error *error) {
    int device = 0, capture_mode = CU_CAPTURE_RELAXED;
    TRY(libcuda_start(error));
    if (libcuda.cuCtxGetDevice(&device) != 0) TRY(libcuda_find_device(uuid, &device, error));
    TRY(enter(device, &view->context, error));
    view->size = size;
    libcuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    const dcd_code code = register_page(page, view, error);
    libcuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    leave();
    return code;
}

static void unpin(void *page, const gpu_view *view) {
    if (libcuda.cuCtxPushCurrent(view->context) != 0) return;
    libcuda.cuMemHostUnregister(page);
    leave();
}

static dcd_code ring(const gpu_view *view, const word_store *stores, int count, void *stream,
                     dcd_error *error) {
    const device_address word = (uintptr_t)view->address;
    memory_op ops[MAX_RING_STORES + 1];
    for (int i = 0; i < count; i++)
        ops[i] = (memory_op){CU_WRITE_VALUE_32, word + stores[i].offset, .value = stores[i].value};
    ops[count] = (memory_op){CU_WAIT_VALUE_32, word, .flags = CU_WAIT_UNTIL_EQUAL};
    TRY(CU(cuCtxPushCurrent, view->context));
    const dcd_code code = CU(cuStreamBatchMemOp, stream, (unsigned)count + 1, ops, 0);
    leave();
    return code;
}

const gpu_driver cuda_driver = {map, unmap, ipc_handle, pin, unpin, ring};
