/* Finding ROCm's runtime. */
#ifndef DECODED_PROTO_DRIVERS_HIP_LIBRARY_H
#define DECODED_PROTO_DRIVERS_HIP_LIBRARY_H

#include "proto/error.h"

#include <dlfcn.h>

/* One that the process has loaded comes first: PyTorch brings its own, and a second runtime would
 * know neither its memory nor its streams. NULL if there is none, with the reason in dlerror. */
static inline void *hip_library_open(void) {
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6",
                                        "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so"};
    void *library = NULL;
    for (int loaded = 1; loaded >= 0; loaded--)
        for (size_t i = 0; i < COUNT_OF(names) && !library; i++)
            library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL | (loaded ? RTLD_NOLOAD : 0));
    return library;
}

#endif
