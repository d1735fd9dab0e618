#include "kernels/nvidia_survey.h"

#include "kernels/nvidia_uuid.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { CU_NO_DEVICE = 100, CU_ATTRIBUTE_MPS_ENABLED = 133 };

typedef struct driver {
    int (*init)(unsigned flags);
    int (*error_text)(int status, const char **text);
    int (*version)(int *version);
    int (*count)(int *count);
    int (*name)(char *name, int size, int device);
    int (*uuid)(char *bytes, int device);
    int (*attribute)(int *value, int attribute, int device);
} driver;

static dcd_code load(driver *cuda, dcd_error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) return fail(error, DCD_NO_DEVICE, "%s", dlerror());
    const struct {
        const char *symbol;
        void *slot;
    } functions[] = {{"cuInit", &cuda->init},
                     {"cuGetErrorString", &cuda->error_text},
                     {"cuDriverGetVersion", &cuda->version},
                     {"cuDeviceGetCount", &cuda->count},
                     {"cuDeviceGetName", &cuda->name},
                     {"cuDeviceGetUuid_v2", &cuda->uuid},
                     {"cuDeviceGetAttribute", &cuda->attribute}};
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *found = dlsym(library, functions[i].symbol);
        if (!found) return fail(error, DCD_DEVICE_ERROR, "it is too old: %s", dlerror());
        *(void **)functions[i].slot = found;
    }
    return DCD_OK;
}

static void describe(const driver *cuda, int device, surveyed_gpu *gpu) {
    char bytes[NVIDIA_UUID_BYTES] = {0};
    int mps = 0;
    cuda->name(gpu->name, sizeof gpu->name, device);
    cuda->uuid(bytes, device);
    nvidia_uuid_text(bytes, gpu->uuid, sizeof gpu->uuid);
    if (cuda->attribute(&mps, CU_ATTRIBUTE_MPS_ENABLED, device) == 0)
        gpu->mps = mps ? MPS_ON : MPS_OFF;
}

dcd_code nvidia_survey_take(nvidia_survey *survey, dcd_error *error) {
    driver cuda;
    memset(survey, 0, sizeof *survey);
    TRY(load(&cuda, error));
    cuda.version(&survey->version);
    int status = cuda.init(0);
    if (status == CU_NO_DEVICE) return DCD_OK;
    if (status == 0) status = cuda.count(&survey->count);
    if (status != 0) {
        const char *reason = NULL;
        cuda.error_text(status, &reason);
        return fail(error, DCD_DEVICE_ERROR, "%s", reason ? reason : "unknown CUDA error");
    }
    if (survey->count > MAX_SURVEYED_GPUS) survey->count = MAX_SURVEYED_GPUS;
    for (int device = 0; device < survey->count; device++)
        describe(&cuda, device, &survey->gpus[device]);
    return DCD_OK;
}

const surveyed_gpu *nvidia_survey_find(const nvidia_survey *survey, const char *uuid) {
    for (int device = 0; device < survey->count; device++)
        if (strcmp(survey->gpus[device].uuid, uuid) == 0) return &survey->gpus[device];
    return NULL;
}
