/* As much of NVIDIA's driver as decodectl doctor asks. $MOCK_GPUS has a character for each GPU,
 * whose UUID is that byte throughout. $MOCK_INIT is cuInit's status, and $MOCK_MPS 0 or 1. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { INVALID_VALUE = 1, MPS_ENABLED = 133, UUID_BYTES = 16 };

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
    snprintf(name, (size_t)size, "NVIDIA Mock %d", device);
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    memset(bytes, setting("MOCK_GPUS")[device], UUID_BYTES);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    (void)device;
    *value = setting("MOCK_MPS")[0] == '1';
    return attribute == MPS_ENABLED && setting("MOCK_MPS")[0] ? 0 : INVALID_VALUE;
}
