#include "proto/drivers/libcuda.h"

#include "proto/drivers/loading.h"
#include "proto/drivers/nvidia_uuid.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

enum { MAX_DEVICES = 64 };

struct libcuda libcuda;

dcd_code libcuda_check(int status, const char *what, dcd_error *error) {
    if (status == 0) return DCD_OK;
    const char *reason = NULL;
    libcuda.cuGetErrorString(status, &reason);
    const dcd_code code = status == CU_OUT_OF_MEMORY ? DCD_OUT_OF_MEMORY : DCD_DEVICE_ERROR;
    return fail(error, code, "%s: %s", what, reason ? reason : "unknown CUDA error");
}

#define X(name, suffix, parameters) {#name suffix, &libcuda.name},
static const driver_symbol questions[] = {LIBCUDA_QUESTIONS(X)}, actions[] = {LIBCUDA_ACTIONS(X)};
#undef X

static dcd_code load(dcd_error *error) {
    libcuda.library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return driver_look_up(libcuda.library, "CUDA", questions, COUNT_OF(questions), error);
}

dcd_code libcuda_load(dcd_error *error) {
    static driver_loading loading = {.load = load, .lock = PTHREAD_MUTEX_INITIALIZER};
    return driver_load_once(&loading, error);
}

static dcd_code start(dcd_error *error) {
    TRY(libcuda_load(error));
    TRY(driver_look_up(libcuda.library, "CUDA", actions, COUNT_OF(actions), error));
    if (CU(cuInit, 0) == DCD_OK) return DCD_OK;
    error_prefix(error, "the CUDA driver does not start");
    return error->code = DCD_NO_DEVICE;
}

dcd_code libcuda_start(dcd_error *error) {
    static driver_loading loading = {.load = start, .lock = PTHREAD_MUTEX_INITIALIZER};
    return driver_load_once(&loading, error);
}

dcd_code libcuda_find_device(const char *uuid, int *device, dcd_error *error) {
    int count = 0;
    TRY(libcuda_start(error));
    TRY(CU(cuDeviceGetCount, &count));
    for (*device = 0; *device < count; ++*device) {
        char bytes[NVIDIA_UUID_BYTES], text[48];
        TRY(CU(cuDeviceGetUuid, bytes, *device));
        nvidia_uuid_text(bytes, text, sizeof text);
        /* What comes before the first dash says only whether it is a MIG instance. */
        if (!uuid[0] || strcmp(strchrnul(uuid, '-'), strchr(text, '-')) == 0) return DCD_OK;
    }
    return fail(error, DCD_NO_DEVICE,
                "this process cannot see the daemon's GPU, %s; check CUDA_VISIBLE_DEVICES", uuid);
}

dcd_code libcuda_primary_context(int device, void **context, dcd_error *error) {
    static _Atomic(void *) kept[MAX_DEVICES];
    const bool has_place = device >= 0 && device < MAX_DEVICES;
    *context = has_place ? kept[device] : NULL;
    if (*context) return DCD_OK;
    TRY(libcuda_start(error));
    TRY(CU(cuDevicePrimaryCtxRetain, context, device));
    if (has_place) kept[device] = *context;
    return DCD_OK;
}
