#include "proto/drivers/nvidia_survey.h"

#include "proto/drivers/libcuda.h"
#include "proto/drivers/nvidia_uuid.h"

#include <string.h>

static void describe(int device, surveyed_gpu *gpu) {
    char bytes[NVIDIA_UUID_BYTES] = {0};
    int mps = 0, major = 0, minor = 0;
    libcuda.cuDeviceGetName(gpu->name, sizeof gpu->name, device);
    libcuda.cuDeviceGetUuid(bytes, device);
    nvidia_uuid_text(bytes, gpu->uuid, sizeof gpu->uuid);
    /* CUDA_VISIBLE_DEVICES knows an instance only by this form. */
    if (strstr(gpu->name, " MIG ")) memcpy(gpu->uuid, "MIG", strlen("MIG"));
    libcuda.cuDeviceGetAttribute(&major, CU_ATTRIBUTE_CAPABILITY_MAJOR, device);
    libcuda.cuDeviceGetAttribute(&minor, CU_ATTRIBUTE_CAPABILITY_MINOR, device);
    gpu->capability = 10 * major + minor;
    if (libcuda.cuDeviceGetAttribute(&mps, CU_ATTRIBUTE_MPS_ENABLED, device) == 0)
        gpu->mps = mps ? MPS_ON : MPS_OFF;
}

dcd_code nvidia_survey_take(nvidia_survey *survey, dcd_error *error) {
    memset(survey, 0, sizeof *survey);
    TRY(libcuda_load(error));
    libcuda.cuDriverGetVersion(&survey->version);
    int status = libcuda.cuInit(0);
    if (status == CU_NO_DEVICE) return DCD_OK;
    if (status == 0) status = libcuda.cuDeviceGetCount(&survey->count);
    if (status != 0) {
        const char *reason = NULL;
        libcuda.cuGetErrorString(status, &reason);
        return fail(error, DCD_DEVICE_ERROR, "%s", reason ? reason : "unknown CUDA error");
    }
    if (survey->count > MAX_SURVEYED_GPUS) survey->count = MAX_SURVEYED_GPUS;
    for (int device = 0; device < survey->count; device++) describe(device, &survey->gpus[device]);
    return DCD_OK;
}

const surveyed_gpu *nvidia_survey_find(const nvidia_survey *survey, const char *uuid) {
    for (int device = 0; device < survey->count; device++)
        if (strcmp(survey->gpus[device].uuid, uuid) == 0) return &survey->gpus[device];
    return NULL;
}
