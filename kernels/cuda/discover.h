/* Finding a CUDA device, and the driver's functions that the runtime library does not wrap. */
#ifndef DECODED_KERNELS_CUDA_DISCOVER_H
#define DECODED_KERNELS_CUDA_DISCOVER_H

#include "kernels/backend.h"

#include <cuda.h>

#define CUDA_DRIVER_FUNCTIONS(X)                                                                   \
    X(cuDeviceGetAttribute, device_attribute)                                                      \
    X(cuMemGetAllocationGranularity, granularity)                                                  \
    X(cuMemCreate, create)                                                                         \
    X(cuMemExportToShareableHandle, export_handle)                                                 \
    X(cuMemImportFromShareableHandle, import_handle)                                               \
    X(cuMemGetAllocationPropertiesFromHandle, properties)                                          \
    X(cuMemRelease, release)                                                                       \
    X(cuMemAddressReserve, address_reserve)                                                        \
    X(cuMemAddressFree, address_free)                                                              \
    X(cuMemMap, map)                                                                               \
    X(cuMemSetAccess, set_access)                                                                  \
    X(cuMemUnmap, unmap)                                                                           \
    X(cuMemGetAddressRange, address_range)

typedef struct cuda_driver_table {
#define X(function, member) __typeof__(function) *member;
    CUDA_DRIVER_FUNCTIONS(X)
#undef X
} cuda_driver_table;

extern cuda_driver_table cuda_driver; /* filled by cuda_start */

dcd_code cuda_start(int ordinal, device_info *device, dcd_error *error);

/* Device memory that can be exported as a descriptor. */
CUmemAllocationProp cuda_slab_properties(int ordinal);

#endif
