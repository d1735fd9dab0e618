/* The plan cache. A plan is a back end's choice of kernel for an op and a shape. It is plain data
 * that is copied out, so the cache may drop any at any time. Any thread may use a planner. */
#ifndef DECODED_KERNELS_PROGRAM_PLANNER_H
#define DECODED_KERNELS_PROGRAM_PLANNER_H

#include "kernels/backend.h"

#include <pthread.h>

typedef struct plan_counts {
    _Atomic uint64_t hits, misses, evictions, cached;
} plan_counts;

typedef struct planner {
    const backend *api;
    const device_info *device;
    uint64_t most; /* past so many plans, the one that was used longest ago goes */
    plan_counts *counts;

    pthread_mutex_t lock; /* of what follows */
    struct cached_plan *plans, *by_use;
} planner;

/* The device and the counts must outlive it. */
void planner_init(planner *p, const backend *api, const device_info *device, uint64_t most,
                  plan_counts *counts);
void planner_destroy(planner *p);

/* For a call that is not empty. */
dcd_code planner_find(planner *p, const op_checked *call, op_plan *plan, dcd_error *error);

#endif
