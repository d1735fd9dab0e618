/* No driver and no such device are no_device. Anything else that stops us is device_error, so that
 * a broken GPU is never taken for a missing one. */
#include "kernels/cuda/discover.h"
#include "kernels/cuda/chip.h"
#include "kernels/cuda/status.h"
#include "proto/drivers/nvidia_survey.h"
#include "proto/drivers/support.h"

#include <stdio.h>

cuda_driver_table cuda_driver;
cuda_target cuda_chip;

CUmemAllocationProp cuda_slab_properties(int ordinal) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
    };
}

static dcd_code find_device(int ordinal, dcd_error *error) {
    int version = 0, count = 0;
    cudaDriverGetVersion(&version);
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorStubLibrary || (status == cudaErrorInsufficientDriver && version == 0))
        return fail(error, DCD_NO_DEVICE, "no NVIDIA driver is installed (libcuda.so.1)");
    if (status == cudaErrorNoDevice)
        return fail(error, DCD_NO_DEVICE, "the NVIDIA driver sees no GPU");
    if (status == cudaErrorInsufficientDriver)
        return fail(error, DCD_DEVICE_ERROR,
                    "the NVIDIA driver supports CUDA %d.%d and this build needs %d", version / 1000,
                    version % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return fail(error, DCD_DEVICE_ERROR, "starting CUDA: %s", cudaGetErrorString(status));
    if (ordinal < 0 || ordinal >= count)
        return fail(error, DCD_NO_DEVICE, "there is no GPU %d: the NVIDIA driver sees %d", ordinal,
                    count);
    return DCD_OK;
}

static dcd_code load_driver(dcd_error *error) {
#define X(function, member)                                                                        \
    TRY(cuda_driver_function(#function, (void **)&cuda_driver.member, error));
    CUDA_DRIVER_FUNCTIONS(X)
#undef X
    return DCD_OK;
}

/* 0 if the driver does not know it. */
static int attribute(CUdevice_attribute which, int ordinal) {
    int value = 0;
    return cuda_driver.device_attribute(&value, which, ordinal) == CUDA_SUCCESS ? value : 0;
}

/* Two transfers in each cycle of a clock that is given in kHz. */
static uint64_t memory_rate(int ordinal) {
    return UINT64_C(2000) * (uint64_t)attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, ordinal) *
           (uint64_t)attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, ordinal) / 8;
}

static void describe(int ordinal, const struct cudaDeviceProp *properties, device_info *device) {
    const CUmemAllocationProp slab = cuda_slab_properties(ordinal);
    size_t unit = 0;
    const bool slabs =
        attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, ordinal) &&
        cuda_driver.granularity(&unit, &slab, CU_MEM_ALLOC_GRANULARITY_MINIMUM) == CUDA_SUCCESS;
    *device = (device_info){
        .ordinal = ordinal,
        .processors = properties->multiProcessorCount,
        .shared_bytes = cuda_chip.form == cuda_chip.chip
                            ? (int32_t)properties->sharedMemPerBlockOptin
                            : LEAST_SHARED_BYTES,
        .memory_bytes = properties->totalGlobalMem,
        .cache_bytes = (uint64_t)properties->l2CacheSize,
        .memory_rate = memory_rate(ordinal),
        .slab_unit = slabs ? unit : 2 << 20,
        .ipc_imports = properties->unifiedAddressing,
        .device_slabs = slabs,
    };
    snprintf(device->arch, sizeof device->arch, "sm_%d", cuda_chip.chip);
    snprintf(device->name, sizeof device->name, "%.127s", properties->name);
}

/* As the clients find it. The runtime's properties would give a MIG instance its card's UUID. */
static dcd_code find_uuid(device_info *device, dcd_error *error) {
    nvidia_survey survey;
    TRY(nvidia_survey_take(&survey, error));
    if (device->ordinal < survey.count)
        snprintf(device->uuid, sizeof device->uuid, "%s", survey.gpus[device->ordinal].uuid);
    return DCD_OK;
}

static dcd_code find_target(const struct cudaDeviceProp *properties, dcd_error *error) {
    static const cuda_target targets[] = {TARGETS};
    const int chip = 10 * properties->major + properties->minor;
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        if (targets[i].chip != chip) continue;
        cuda_chip = targets[i];
        return DCD_OK;
    }
    return fail(
        error, DCD_DEVICE_ERROR,
        "the %s is sm_%d, which this build was not compiled for: build again on this machine%s",
        properties->name, chip,
        chip >= 100 ? ", with CUDA " LEAST_CUDA_FOR_BLACKWELL " or later" : "");
}

dcd_code cuda_start(int ordinal, device_info *device, dcd_error *error) {
    TRY(find_device(ordinal, error));

    struct cudaDeviceProp properties;
    const cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
    if (status != cudaSuccess)
        return fail(error, DCD_DEVICE_ERROR, "querying GPU %d: %s", ordinal,
                    cudaGetErrorString(status));
    TRY(check_nvidia_model(ordinal, error));
    TRY(find_target(&properties, error));
    TRY(load_driver(error));
    describe(ordinal, &properties, device);
    return find_uuid(device, error);
}
