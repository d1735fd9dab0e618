/* The engine as the stats and the metrics see it. */
#ifndef DECODED_DAEMON_ADMIN_OVERVIEW_H
#define DECODED_DAEMON_ADMIN_OVERVIEW_H

#include "daemon/handlers/services.h"
#include "proto/drivers/nvidia_survey.h"

typedef struct overview {
    const services *services;
    const counter *errors; /* by code */
    const credentials *credentials;
    mps_state mps;
    uint64_t started_ns;

    void *context;
    /* "loading", "serving", "draining", or "stalled" while the device is late. */
    const char *(*state)(void *context);
    /* On DCD_OK `asker` is answered: once the engine drains, or with the cause. */
    dcd_code (*restart)(void *context, exchange *asker, dcd_error *error);
} overview;

static inline uint64_t engine_crashes(const ledger *book) { return book->epoch - 1 - book->drains; }

#endif
