/* What the NVIDIA driver tells this process, asked through dlopen and with no context made. */
#ifndef DECODED_PROTO_DRIVERS_NVIDIA_SURVEY_H
#define DECODED_PROTO_DRIVERS_NVIDIA_SURVEY_H

#include "proto/error.h"

enum { MAX_SURVEYED_GPUS = 64 };

typedef enum mps_state { MPS_UNKNOWN, MPS_OFF, MPS_ON } mps_state; /* drivers tell from CUDA 12.3 */

typedef struct surveyed_gpu {
    char name[128], uuid[48];
    int capability; /* as 10 * major + minor; 0 if unknown */
    mps_state mps;
} surveyed_gpu;

typedef struct nvidia_survey {
    int version; /* of CUDA, as 1000 * major + 10 * minor */
    int count;
    surveyed_gpu gpus[MAX_SURVEYED_GPUS];
} nvidia_survey;

/* DCD_NO_DEVICE without the driver's library; another code if it is too old or does not start. */
dcd_code nvidia_survey_take(nvidia_survey *survey, dcd_error *error);
/* NULL if this process does not see that GPU. */
const surveyed_gpu *nvidia_survey_find(const nvidia_survey *survey, const char *uuid);

#endif
