/* Finding an AMD device. */
#ifndef DECODED_KERNELS_HIP_DISCOVER_H
#define DECODED_KERNELS_HIP_DISCOVER_H

#include "kernels/backend.h"

dcd_code hip_start(int ordinal, device_info *device, dcd_error *error);

#endif
