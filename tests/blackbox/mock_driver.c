/* As much of NVIDIA's driver as decodectl doctor and decoded/cuda.h ask.
 * $MOCK_GPUS has a character for each GPU,
 * whose UUID is that byte throughout. $MOCK_INIT is cuInit's status, and $MOCK_MPS 0 or 1.
 * $MOCK_CHIP is as in 86, and $MOCK_NAME ends each name. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { INVALID_VALUE = 1, MAJOR = 75, MINOR = 76, MPS_ENABLED = 133, UUID_BYTES = 16 };

static const char *setting(const char *name) {
    const char *text = getenv(name);
    return text ? text : "";
}

int cuInit(unsigned flags) {
    return flags ? INVALID_VALUE : (int)strtol(setting("MOCK_INIT"), NULL, 10);
}

int cuGetErrorString(int status, const char **text) {
    *text = status ? "driver and kernel module differ" : "no error";
    return 0;
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = (int)strlen(setting("MOCK_GPUS"));
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "NVIDIA Mock %d%s", device, setting("MOCK_NAME"));
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    memset(bytes, setting("MOCK_GPUS")[device], UUID_BYTES);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    (void)device;
    const int chip = (int)strtol(setting("MOCK_CHIP"), NULL, 10);
    *value = attribute == MAJOR ? chip / 10 : chip % 10;
    if (attribute == MAJOR || attribute == MINOR) return 0;
    *value = setting("MOCK_MPS")[0] == '1';
    return attribute == MPS_ENABLED && setting("MOCK_MPS")[0] ? 0 : INVALID_VALUE;
}

/* ---- With contexts. The device's memory is the host's, in allocations of a page. ---- */

enum { INVALID_CONTEXT = 201, BUFFER_ID = 7, PAGE = 4096 };

static char contexts[8];
static _Thread_local char *current;

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &contexts[device];
    return 0;
}

int cuCtxPushCurrent_v2(void *context) {
    if (current) return INVALID_CONTEXT; /* the last one was left behind */
    current = context;
    return 0;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = current;
    current = NULL;
    return 0;
}

int cuPointerGetAttribute(size_t *value, int attribute, size_t address) {
    *value = address / PAGE;
    return current && attribute == BUFFER_ID && address ? 0 : INVALID_VALUE;
}

int cuMemGetAddressRange_v2(size_t *base, size_t *size, size_t address) {
    *base = address / PAGE * PAGE;
    *size = PAGE;
    return current ? 0 : INVALID_CONTEXT;
}

int cuMemcpy(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
    return current ? 0 : INVALID_CONTEXT;
}

int cuStreamSynchronize(void *stream) {
    return current ? printf("stream %p on %td\n", stream, current - contexts) < 0 : INVALID_CONTEXT;
}

int cuCtxSynchronize(void) {
    return current ? printf("all on %td\n", current - contexts) < 0 : INVALID_CONTEXT;
}

int cuThreadExchangeStreamCaptureMode(const int *mode) { return printf("mode %d\n", *mode) < 0; }

/* clang-format off */
#define UNUSED(name) int name(void) { return INVALID_VALUE; }
UNUSED(cuCtxGetCurrent) UNUSED(cuCtxGetDevice) UNUSED(cuMemAlloc_v2) UNUSED(cuMemFree_v2)
UNUSED(cuMemImportFromShareableHandle) UNUSED(cuMemRelease) UNUSED(cuMemAddressReserve)
UNUSED(cuMemAddressFree) UNUSED(cuMemMap) UNUSED(cuMemUnmap) UNUSED(cuMemSetAccess)
UNUSED(cuIpcGetMemHandle) UNUSED(cuMemHostRegister_v2) UNUSED(cuMemHostUnregister)
UNUSED(cuMemHostGetDevicePointer_v2) UNUSED(cuStreamBatchMemOp_v2)
    /* clang-format on */
