/* What the loop thread gives the device thread to do. */
#ifndef DECODED_DAEMON_DEVICE_JOB_H
#define DECODED_DAEMON_DEVICE_JOB_H

#include "kernels/program/profile.h"
#include "proto/wire/doorbell.h"

#include <uthash.h>

enum { MAX_CALLS = 2048 }; /* of a list, or of a step that does not overlap */

typedef struct lane lane;

/* A program on a lane. The loop thread owns the memory, zeroes it and fills the first fields. All
 * of a lane's steps share one workspace, which holds their temporaries too. */
typedef struct step {
    uint32_t number; /* unique in the lane */
    const program *program;
    /* The sizes that are compiled before its first run, and kept; without any, the largest. Other
     * sizes are compiled when they first run, which holds up this lane alone. */
    const dcd_sizes *sizes;
    int size_count;
    /* A run is launched while the one before it runs, so that the GPU never waits. The price is
     * that a fault fails both. */
    bool overlaps;
    bool on_published_weights; /* its one call is a GEMV that other clients may be making too */

    struct built_step *built; /* the device thread's */
    UT_hash_handle hh;
} step;

typedef enum job_kind {
    JOB_RUN,          /* `before`, then `calls` or `step` if there is one, then `after` */
    JOB_ADD_STEP,     /* and compiles it */
    JOB_RESTORE_STEP, /* to be compiled when it first runs */
    JOB_REMOVE_STEP,  /* the rest cannot fail */
    JOB_ADD_DOORBELL,
    JOB_REMOVE_DOORBELL,
    JOB_CLOSE_LANE, /* cancels what has not started, removes everything and frees the lane */
} job_kind;

/* Copies in order; one with no `src` writes zeros. Small ones that follow each other and do not
 * overlap are one launch. */
typedef struct copy_list {
    copy_span *spans;
    int count;
} copy_list;

typedef struct job {
    job_kind kind;
    lane *lane;
    call_list *calls;
    bool on_published_weights; /* of `calls`, as of a step */
    step *step;
    dcd_sizes sizes;           /* at which `step` runs; see program_check_sizes */
    struct doorbell *doorbell; /* with JOB_RUN, the one that rang */
    copy_list before, after;
    /* Unless NULL, gets an entry for each call of `step`. The run then waits until the lane is
     * idle, is compiled for the purpose, and takes no turns with other lanes. */
    call_profile *profile;
    int weight;                       /* unless it is 0, the lane's from this job's arrival on */
    uint64_t arrived_ns, deadline_ns; /* no deadline if 0 */
    _Atomic uint64_t *launches;       /* unless NULL, gets `number` just before the launch */
    uint64_t number;
    void (*done)(struct job *); /* for the loop thread */

    dcd_error error;
    int failed_call; /* -1 if no one call is to blame */
    uint64_t launched_ns, finished_ns;
    uint64_t served_ns; /* the GPU time that its lane was charged for it */

    const compiled *compiled; /* the device thread's, as are these */
    bool planned, ready;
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

#endif
