/* Which models of GPU decoded has kernels for. The driver names the model, so this needs no back
 * end, and holds whatever this build was compiled for. */
#ifndef DECODED_PROTO_DRIVERS_SUPPORT_H
#define DECODED_PROTO_DRIVERS_SUPPORT_H

#include "proto/error.h"

/* Each gives DCD_UNSUPPORTED, with a sentence for the user, only if the driver names a model that
 * is not ours. Whatever else is wrong is left for the back end to find. */
dcd_code check_nvidia_model(int ordinal, dcd_error *error);
dcd_code check_amd_model(int ordinal, dcd_error *error);

static inline dcd_code check_gpu_models(int ordinal, dcd_error *error) {
    TRY(check_nvidia_model(ordinal, error));
    return check_amd_model(ordinal, error);
}

#endif
