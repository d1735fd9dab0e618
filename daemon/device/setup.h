/* What the device thread is started with. */
#ifndef DECODED_DAEMON_DEVICE_SETUP_H
#define DECODED_DAEMON_DEVICE_SETUP_H

#include "daemon/config.h"
#include "daemon/device/usage.h"
#include "kernels/backend.h"

typedef struct scheduler scheduler;

typedef struct scheduler_setup {
    const config *settings;
    const backend *api;
    const device_info *device;
    device_stats *stats;
    counter *errors; /* by code; doorbells' failures are added */
    int lanes;       /* how many slots there are */
    /* Called on the device thread when there are jobs to collect. */
    void (*notify)(void *context);
    void *context;
} scheduler_setup;

#endif
