/* How a GPU kernel joins its back end. A .cu file of this folder is compiled for both vendors, and
 * ends with PORTABLE_KERNEL. A vendor's own file ends with VENDOR_KERNEL, which takes its place and
 * may hand shapes on to portable_FAMILY. An op with neither is `unsupported`.
 *
 * Kernels also run inside other programs, on the caller's stream and current device and without the
 * back end's `open`. So they keep no state outside the plan, and `plan` does whatever a device
 * needs before a launch (prepare_kernel). */
#ifndef DECODED_KERNELS_GPU_OPS_H
#define DECODED_KERNELS_GPU_OPS_H

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Weak, so the address of one that nobody defines is NULL. Not const, because clang would then
 * emit them for the device too. */
#define OP(constant, name, family, help)                                                           \
    extern op_kernel portable_##family __attribute__((weak, visibility("hidden")));                \
    extern op_kernel vendor_##family __attribute__((weak, visibility("hidden")));
#include "proto/ops/list.def"
#undef OP

/* backend.join, if the vendor has one. */
dcd_code vendor_join(const planned_call *calls, int count, int *joined, dcd_error *error)
    __attribute__((weak, visibility("hidden")));

#define PORTABLE_KERNEL(family, plan, launch) op_kernel portable_##family = {plan, launch}
#define VENDOR_KERNEL(family, plan, launch) op_kernel vendor_##family = {plan, launch}

#ifdef __cplusplus
}
#endif
#endif
