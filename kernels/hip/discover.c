/* No driver and no such device are no_device. Anything else that stops us is device_error, so that
 * a broken GPU is never taken for a missing one. */
#include "kernels/hip/discover.h"
#include "kernels/hip/allocation.h"
#include "kernels/hip/status.h"
#include "proto/wire/hip_descriptor.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    LEAST_SLAB_UNIT = 2 << 20,  /* the runtime's own is one page, too little for the GPU's TLB */
    INFINITY_CACHE = 256 << 20, /* on both chips, behind the L2 that the runtime reports */
};

static int runtime_version(void) {
    int version = 0;
    return cleared(hipRuntimeGetVersion(&version)) == hipSuccess ? version : 0;
}

static dcd_code find_device(int ordinal, dcd_error *error) {
    int count = 0;
    const hipError_t status = cleared(hipGetDeviceCount(&count));
    /* A runtime that cannot open the driver says that the device is invalid. */
    if (status == hipErrorNoDevice || status == hipErrorInvalidDevice)
        return fail(error, DCD_NO_DEVICE, "ROCm sees no AMD GPU: %s",
                    access("/dev/kfd", F_OK) != 0          ? "there is no /dev/kfd"
                    : access("/dev/kfd", R_OK | W_OK) != 0 ? "this user may not open /dev/kfd"
                                                           : "check HIP_VISIBLE_DEVICES");
    if (status != hipSuccess)
        return fail(error, DCD_DEVICE_ERROR, "starting HIP: %s", hipGetErrorString(status));
    if (ordinal < 0 || ordinal >= count)
        return fail(error, DCD_NO_DEVICE, "there is no GPU %d: ROCm sees %d", ordinal, count);
    if (runtime_version() < FIRST_HIP_WITH_DESCRIPTORS)
        return fail(error, DCD_DEVICE_ERROR,
                    "this build's HIP has the version number %d, and decoded needs that of ROCm "
                    "6.4.2 or later: install it and build again",
                    runtime_version());
    return DCD_OK;
}

static bool has_kernels_for(const char *arch) {
    char word[64];
    snprintf(word, sizeof word, " %s ", arch);
    return strstr(" " DECODED_HIP_TARGETS " ", word) != NULL;
}

/* On an old kernel driver, the runtime refuses these calls. */
static bool shares_slabs(int ordinal, uint64_t size) {
    gpu_allocation created = 0, imported = 0;
    int fd = -1;
    if (hip_allocation_create(ordinal, size, &created) != hipSuccess) return false;
    const bool exported = hip_allocation_export(created, &fd) == hipSuccess;
    hip_allocation_release(created);
    if (!exported) return false;
    const bool shared = hip_allocation_import(fd, &imported) == hipSuccess;
    if (shared) hip_allocation_release(imported);
    close(fd);
    return shared;
}

static void describe(int ordinal, const hipDeviceProp_t *properties, device_info *device) {
    *device = (device_info){
        .ordinal = ordinal,
        .processors = properties->multiProcessorCount,
        .shared_bytes = (int32_t)properties->sharedMemPerBlock,
        .memory_bytes = properties->totalGlobalMem,
        .cache_bytes = INFINITY_CACHE,
        .ipc_imports = true,
    };
    const char *arch = properties->gcnArchName; /* as in gfx942:sramecc+:xnack- */
    snprintf(device->arch, sizeof device->arch, "%.*s", (int)strcspn(arch, ":"), arch);
    snprintf(device->name, sizeof device->name, "%.127s",
             properties->name[0] ? properties->name : device->arch);
}

dcd_code hip_start(int ordinal, device_info *device, dcd_error *error) {
    TRY(find_device(ordinal, error));

    hipDeviceProp_t properties;
    hipUUID uuid; /* 16 hexadecimal digits, as text */
    hipError_t status = cleared(hipGetDeviceProperties(&properties, ordinal));
    if (status == hipSuccess) status = cleared(hipDeviceGetUuid(&uuid, ordinal));
    if (status == hipSuccess) status = cleared(hipSetDevice(ordinal));
    if (status != hipSuccess)
        return fail(error, DCD_DEVICE_ERROR, "querying GPU %d: %s", ordinal,
                    hipGetErrorString(status));
    describe(ordinal, &properties, device);
    snprintf(device->uuid, sizeof device->uuid, "GPU-%.16s", uuid.bytes);
    if (!has_kernels_for(device->arch))
        return fail(error, DCD_DEVICE_ERROR, "%s is %s and this build has kernels for: %s",
                    device->name, device->arch, DECODED_HIP_TARGETS);

    uint64_t unit = 0;
    const bool has_unit = hip_allocation_unit(ordinal, &unit) == hipSuccess;
    device->slab_unit = MAX(unit, LEAST_SLAB_UNIT);
    device->device_slabs = has_unit && shares_slabs(ordinal, device->slab_unit);
    return DCD_OK;
}
