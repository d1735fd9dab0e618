/* Opening the device, binding threads to it, and telling a lost device from a failed call. */
#include "kernels/gpu/gpu.h"

gpu_device gpu;

dcd_code gpu_check(gpu_status status, const char *what, dcd_error *error) {
    if (status == 0) return DCD_OK;
    const dcd_code code = vendor_runtime.status_code(status);
    return fail(error, code, "%s: %s", what, vendor_runtime.status_text(status));
}

dcd_code gpu_check_foreign(gpu_status status, const char *what, dcd_error *error) {
    if (status == 0 || vendor_runtime.status_code(status) == DCD_OUT_OF_MEMORY)
        return gpu_check(status, what, error);
    TRY(gpu_check(vendor_runtime.stream_query(gpu.idle), what, error));
    return fail(error, DCD_BAD_ARGUMENT, "%s: %s", what, vendor_runtime.status_text(status));
}

dcd_code gpu_enter(dcd_error *error) {
    static _Thread_local bool bound;
    if (bound) return DCD_OK;
    if (!gpu.open)
        return fail(error, DCD_NO_DEVICE, "the %s back end is not open", vendor_runtime.name);
    TRY(gpu_check(vendor_runtime.bind_thread(gpu.info.ordinal), "selecting the GPU", error));
    bound = true;
    return DCD_OK;
}

static dcd_code set_up(gpu_device *device, dcd_error *error) {
    const int ordinal = device->info.ordinal;
    TRY(gpu_check(vendor_runtime.bind_thread(ordinal), "creating a GPU context", error));
    TRY(gpu_prepare_stream_kernels(&device->info, error));
    TRY(gpu_check(vendor_runtime.pool_create(ordinal, &device->pool), "creating a pool", error));
    return gpu_check(vendor_runtime.stream_create(&device->idle), "creating a stream", error);
}

dcd_code gpu_open(int ordinal, device_info *device, dcd_error *error) {
    if (!gpu.open) {
        gpu_device opened = {.open = true};
        TRY(vendor_runtime.start(ordinal, &opened.info, error));
        if (set_up(&opened, error) != DCD_OK) {
            if (error) error->code = DCD_DEVICE_ERROR;
            return DCD_DEVICE_ERROR;
        }
        gpu = opened;
    }
    if (ordinal != gpu.info.ordinal)
        return fail(error, DCD_BAD_ARGUMENT, "this process has GPU %d open and cannot open GPU %d",
                    gpu.info.ordinal, ordinal);
    *device = gpu.info;
    return DCD_OK;
}
