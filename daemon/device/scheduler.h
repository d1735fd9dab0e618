/* The device thread, as the loop thread sees it.
 *
 * Each client has a lane: a stream and a queue of jobs, which start in the order of their
 * submission. From scheduler_submit until scheduler_collect returns it, a job belongs to the device
 * thread. None of these functions calls the driver or waits for the GPU, except the first two. */
#ifndef DECODED_DAEMON_DEVICE_SCHEDULER_H
#define DECODED_DAEMON_DEVICE_SCHEDULER_H

#include "daemon/config.h"
#include "daemon/device/usage.h"
#include "kernels/backend.h"
#include "proto/wire/doorbell.h"

#include <uthash.h>

enum { MAX_CALLS = 2048 }; /* of one list or step */

typedef struct scheduler scheduler;
typedef struct lane lane;

/* Checked calls, to run in order. */
typedef struct program {
    op_checked *calls;
    int count;
    double bytes, work;
    bool on_published_weights; /* its one call is a GEMV that other clients may be making too */
} program;

/* A prepared program. The loop thread owns the memory and fills the first two fields. */
typedef struct step {
    uint32_t number;
    program program;
    struct binding **bindings; /* pinned; NULL until the step is built */
    backend_graph *graph;
    UT_hash_handle hh;
} step;

typedef enum job_kind {
    JOB_RUN,          /* `before`, then `program` or `step` if there is one, then `after` */
    JOB_ADD_STEP,     /* and builds it */
    JOB_RESTORE_STEP, /* to be built when it first runs */
    JOB_REMOVE_STEP,  /* the rest cannot fail */
    JOB_ADD_DOORBELL,
    JOB_REMOVE_DOORBELL,
    JOB_CLOSE_LANE, /* cancels what has not started, removes everything and frees the lane */
} job_kind;

typedef struct copy_list {
    copy_span *spans;
    int count;
} copy_list;

typedef struct job {
    job_kind kind;
    lane *lane;
    const program *program;
    step *step;
    struct doorbell *doorbell; /* with JOB_RUN, the one that rang */
    copy_list before, after;
    uint64_t arrived_ns, deadline_ns; /* no deadline if 0 */
    void (*done)(struct job *);       /* for the loop thread */

    dcd_error error;
    int failed_call; /* -1 if no one call is to blame */
    uint64_t launched_ns, finished_ns;
    struct job *prev, *next;
} job;

/* The loop thread owns the memory and fills the first three fields. */
typedef struct doorbell {
    doorbell_page *page;
    int wake_fd;
    uint64_t unheard_since_ns; /* a ring that is already there counts as made then; may be 0 */
    job ring;
    uint32_t rung_step; /* 0 unless `ring` is queued or running */
    uint64_t active_ns;
    bool hot;
    struct doorbell *prev, *next, *lane_prev, *lane_next, *polled_next;
} doorbell;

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

dcd_code scheduler_start(const scheduler_setup *setup, scheduler **started, dcd_error *error);
void scheduler_stop(scheduler *s); /* once every lane is closed */

/* No other open lane may have `slot`. NULL if memory ran out. */
lane *lane_create(scheduler *s, int slot, int weight, usage *counters);

void scheduler_submit(scheduler *s, job *j);
job *scheduler_collect(scheduler *s); /* a utlist list, oldest first */

/* From now on doorbells are left to ring for the next engine. */
void scheduler_drain(scheduler *s);
bool scheduler_drained(const scheduler *s);

/* How long the device thread has been late with a sign of progress; 0 while all is well. */
uint64_t scheduler_overdue_ns(const scheduler *s, uint64_t now);

/* Ends the engine if `code` means that the device is lost, which no call can mend. Any thread. */
void exit_if_device_lost(dcd_code code, const dcd_error *error);

#endif
