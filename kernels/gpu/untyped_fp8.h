// Frameworks on gfx942 keep e4m3fnuz in u8 tensors. Read as e4m3, every value would be doubled.
#ifndef DECODED_KERNELS_GPU_UNTYPED_FP8_H
#define DECODED_KERNELS_GPU_UNTYPED_FP8_H

#include "kernels/backend.h"

#include <cstring>

inline dcd_code refuse_untyped_fp8(const device_info *device, bool untyped, dcd_error *error) {
    if (!untyped || strcmp(device->arch, "gfx942") != 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "on gfx942, an fp8 cache or q that is typed u8 may hold e4m3fnuz, which would be "
                "read as twice its value; it needs OCP e4m3 values, typed e4m3");
}

#endif
