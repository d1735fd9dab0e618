#include "proto/drivers/libcuda.h"

#include <decoded/cuda.h>

/* Ends with the context popped again. */
#define IN_CONTEXT(device, call)                                                                   \
    do {                                                                                           \
        void *context_ = NULL;                                                                     \
        TRY(libcuda_primary_context(device, &context_, error));                                    \
        TRY(CU(cuCtxPushCurrent, context_));                                                       \
        const dcd_code code_ = (call);                                                             \
        libcuda.cuCtxPopCurrent(&context_);                                                        \
        TRY(code_);                                                                                \
    } while (0)

dcd_code dcd_cuda_find_device(const char *uuid, int *device, dcd_error *error) {
    REQUIRE(uuid);
    REQUIRE(device);
    return libcuda_find_device(uuid, device, error);
}

dcd_code dcd_cuda_ignore_captures(dcd_error *error) {
    int mode = CU_CAPTURE_RELAXED;
    TRY(libcuda_start(error));
    return CU(cuThreadExchangeStreamCaptureMode, &mode);
}

dcd_code dcd_cuda_allocation_id(int device, uint64_t address, uint64_t *id, dcd_error *error) {
    REQUIRE(id);
    IN_CONTEXT(device, CU(cuPointerGetAttribute, id, CU_POINTER_BUFFER_ID, address));
    return DCD_OK;
}

dcd_code dcd_cuda_allocation_range(int device, uint64_t address, uint64_t *start, uint64_t *size,
                                   dcd_error *error) {
    REQUIRE(start);
    REQUIRE(size);
    device_address base = 0;
    size_t extent = 0;
    IN_CONTEXT(device, CU(cuMemGetAddressRange, &base, &extent, address));
    *start = base;
    *size = extent;
    return DCD_OK;
}

dcd_code dcd_cuda_wait_for_stream(int device, void *stream, dcd_error *error) {
    IN_CONTEXT(device, CU(cuStreamSynchronize, stream));
    return DCD_OK;
}

dcd_code dcd_cuda_wait_for_device(int device, dcd_error *error) {
    IN_CONTEXT(device, libcuda_check(libcuda.cuCtxSynchronize(), "cuCtxSynchronize", error));
    return DCD_OK;
}

dcd_code dcd_cuda_copy(int device, uint64_t target, uint64_t source, size_t size,
                       dcd_error *error) {
    if (size == 0) return DCD_OK;
    IN_CONTEXT(device, CU(cuMemcpy, target, source, size));
    return dcd_cuda_wait_for_stream(device, NULL, error);
}
