/* NVIDIA's driver, through dlopen, for all but the CUDA back end. Its ABI is stable, so the few
 * types and constants needed are declared here, and nothing that uses it needs the toolkit. */
#ifndef DECODED_PROTO_DRIVERS_LIBCUDA_H
#define DECODED_PROTO_DRIVERS_LIBCUDA_H

#include "proto/error.h"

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
    CU_POINTER_BUFFER_ID = 7,
    CU_POINTER_DEVICE = 9,
    CU_OUT_OF_MEMORY = 2,
    CU_NO_DEVICE = 100,
    CU_ATTRIBUTE_CAPABILITY_MAJOR = 75,
    CU_ATTRIBUTE_CAPABILITY_MINOR = 76,
    CU_ATTRIBUTE_MPS_ENABLED = 133,
};

/* X(name, the symbol's version suffix, parameters). The first list needs no context. */
#define LIBCUDA_QUESTIONS(X)                                                                       \
    X(cuInit, "", (unsigned))                                                                      \
    X(cuGetErrorString, "", (int, const char **))                                                  \
    X(cuDriverGetVersion, "", (int *))                                                             \
    X(cuDeviceGetCount, "", (int *))                                                               \
    X(cuDeviceGetName, "", (char *, int, int))                                                     \
    X(cuDeviceGetUuid, "_v2", (char *, int))                                                       \
    X(cuDeviceGetAttribute, "", (int *, int, int))

#define LIBCUDA_ACTIONS(X)                                                                         \
    X(cuCtxSynchronize, "", (void))                                                                \
    X(cuStreamSynchronize, "", (void *))                                                           \
    X(cuMemAlloc, "_v2", (device_address *, size_t))                                               \
    X(cuMemFree, "_v2", (device_address))                                                          \
    X(cuMemcpy, "", (device_address, device_address, size_t))                                      \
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

extern struct libcuda {
    void *library;
#define X(name, suffix, parameters) int(*name) parameters;
    LIBCUDA_QUESTIONS(X) LIBCUDA_ACTIONS(X)
#undef X
} libcuda;

/* Looks up the questions alone: DCD_NO_DEVICE without the library, DCD_UNSUPPORTED if it is too
 * old. */
dcd_code libcuda_load(dcd_error *error);
/* Looks up every function and starts the driver. Both do their work once. */
dcd_code libcuda_start(dcd_error *error);

dcd_code libcuda_check(int status, const char *what, dcd_error *error);
/* Needs a variable `error`. */
#define CU(name, ...) libcuda_check(libcuda.name(__VA_ARGS__), #name, error)

/* These start the driver. An empty `uuid` finds the first GPU. A primary context is kept for good,
 * as the CUDA runtime keeps it. */
dcd_code libcuda_find_device(const char *uuid, int *device, dcd_error *error);
dcd_code libcuda_primary_context(int device, void **context, dcd_error *error);

#endif
