/* What is copied to the device before a pass, and back after it. */
#ifndef DECODED_DAEMON_MODEL_TRAFFIC_H
#define DECODED_DAEMON_MODEL_TRAFFIC_H

#include "daemon/device/scheduler.h"
#include "daemon/model/blueprint.h"

typedef struct traffic {
    const blueprint *plan;
    const arena *arena;
    char *base;          /* of the arena, on the device */
    slab_mapping pinned; /* a part for each pass in flight */
    uint64_t part_bytes;
    int32_t *table; /* the block table as the device has it, so that only changes are sent */
    struct traffic_part {
        copy_span *spans;
        pass_results results; /* once the pass has ended */
    } parts[PASSES_IN_FLIGHT];
} traffic;

/* These two block. Destroy it after a failure too. */
dcd_code traffic_create(traffic *t, const backend *api, const device_info *device,
                        dcd_error *error);
void traffic_destroy(traffic *t, const backend *api);

/* Sets the job's `before` and `after` for a pass that was just planned, at the job's `sizes`. */
void traffic_fill(traffic *t, int part, const pass *p, job *j);
/* After a job that failed, whose copies may not have been made. */
void traffic_forget(traffic *t);

#endif
