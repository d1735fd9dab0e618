/* The few driver calls are declared here, so that this builds without a toolkit. A CUdeviceptr is
 * passed as a pointer is. */
#include "tests/conformance/gpu_memory.h"

#include "client/lib/hip_library.h"

#include <string.h>

static struct {
    int (*init)(unsigned flags);
    int (*retain_context)(void **context, int device);
    int (*set_context)(void *context);
    int (*allocate)(char **address, size_t bytes);
    int (*release)(char *address);
    int (*copy)(void *to, const void *from, size_t bytes);
    int (*copy_by_kind)(void *to, const void *from, size_t bytes, int kind);
    int (*synchronize)(void);
} driver;

static dcd_code checked(int result, const char *call, dcd_error *error) {
    return result ? fail(error, DCD_DEVICE_ERROR, "%s gave error %d", call, result) : DCD_OK;
}
#define DRIVER(call) checked(driver.call, #call, error)

static bool find(void *library, const char *name, void *function) {
    return (*(void **)function = dlsym(library, name)) != NULL;
}

static dcd_code open_hip(dcd_error *error) {
    void *library = hip_library_open();
    if (!library || !find(library, "hipMalloc", (void *)&driver.allocate) ||
        !find(library, "hipFree", (void *)&driver.release) ||
        !find(library, "hipMemcpy", (void *)&driver.copy_by_kind) ||
        !find(library, "hipDeviceSynchronize", (void *)&driver.synchronize))
        return fail(error, DCD_DEVICE_ERROR, "%s", dlerror());
    return DCD_OK;
}

dcd_code gpu_memory_open(const char *backend, dcd_error *error) {
    if (strcmp(backend, "hip") == 0) return open_hip(error);
    void *context;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library || !find(library, "cuInit", (void *)&driver.init) ||
        !find(library, "cuDevicePrimaryCtxRetain", (void *)&driver.retain_context) ||
        !find(library, "cuCtxSetCurrent", (void *)&driver.set_context) ||
        !find(library, "cuMemAlloc_v2", (void *)&driver.allocate) ||
        !find(library, "cuMemFree_v2", (void *)&driver.release) ||
        !find(library, "cuMemcpy", (void *)&driver.copy) ||
        !find(library, "cuCtxSynchronize", (void *)&driver.synchronize))
        return fail(error, DCD_DEVICE_ERROR, "%s", dlerror());
    TRY(DRIVER(init(0)));
    TRY(DRIVER(retain_context(&context, 0)));
    return DRIVER(set_context(context));
}

dcd_code gpu_memory_allocate(size_t bytes, char **address, dcd_error *error) {
    return DRIVER(allocate(address, bytes));
}

dcd_code gpu_memory_free(char *address, dcd_error *error) { return DRIVER(release(address)); }

dcd_code gpu_memory_copy(void *to, const void *from, size_t bytes, dcd_error *error) {
    enum { HIP_ANY_KIND = 4 };
    TRY(driver.copy ? DRIVER(copy(to, from, bytes))
                    : DRIVER(copy_by_kind(to, from, bytes, HIP_ANY_KIND)));
    return DRIVER(synchronize());
}
