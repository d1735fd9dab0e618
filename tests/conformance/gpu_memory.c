#include "tests/conformance/gpu_memory.h"

#include "proto/drivers/hip_library.h"
#include "proto/drivers/libcuda.h"
#include "proto/drivers/loading.h"

#include <string.h>

static struct {
    int (*allocate)(char **address, size_t bytes);
    int (*release)(char *address);
    int (*copy)(void *to, const void *from, size_t bytes, int kind);
    int (*synchronize)(void);
} hip; /* all NULL on CUDA */

static dcd_code checked(int result, const char *call, dcd_error *error) {
    return result ? fail(error, DCD_DEVICE_ERROR, "%s gave error %d", call, result) : DCD_OK;
}
#define HIP(call) checked(hip.call, #call, error)

dcd_code gpu_memory_open(const char *backend, dcd_error *error) {
    static const driver_symbol symbols[] = {{"hipMalloc", &hip.allocate},
                                            {"hipFree", &hip.release},
                                            {"hipMemcpy", &hip.copy},
                                            {"hipDeviceSynchronize", &hip.synchronize}};
    if (strcmp(backend, "hip") == 0)
        return driver_look_up(hip_library_open(), "HIP", symbols, COUNT_OF(symbols), error);
    void *context = NULL;
    TRY(libcuda_primary_context(0, &context, error));
    return CU(cuCtxPushCurrent, context);
}

dcd_code gpu_memory_allocate(size_t bytes, char **address, dcd_error *error) {
    if (hip.allocate) return HIP(allocate(address, bytes));
    device_address made = 0;
    TRY(CU(cuMemAlloc, &made, bytes));
    memcpy((void *)address, &made, sizeof made);
    return DCD_OK;
}

dcd_code gpu_memory_free(char *address, dcd_error *error) {
    return hip.release ? HIP(release(address)) : CU(cuMemFree, (uintptr_t)address);
}

dcd_code gpu_memory_copy(void *to, const void *from, size_t bytes, dcd_error *error) {
    enum { HIP_ANY_KIND = 4 };
    TRY(hip.copy ? HIP(copy(to, from, bytes, HIP_ANY_KIND))
                 : CU(cuMemcpy, (uintptr_t)to, (uintptr_t)from, bytes));
    return checked(hip.copy ? hip.synchronize() : libcuda.cuCtxSynchronize(), "waiting", error);
}
