/* The data of the device thread. Only that thread touches it, except where noted. */
#ifndef DECODED_DAEMON_DEVICE_STATE_H
#define DECODED_DAEMON_DEVICE_STATE_H

#include "daemon/device/errands.h"
#include "daemon/device/mailbox.h"
#include "daemon/device/setup.h"

/* A second launch keeps the GPU fed while the first is reported; more would only delay others. */
enum { LANE_DEPTH = 2, MERGE_MEMORIES = 8 };

/* What the GPU writes to `done`: a step's graph at its end, and a signal after any other work. */
enum { GRAPH_DONE = 1, ALL_DONE = 2 };

/* Pinned host memory through which the GPU reports on one launch. */
typedef struct report {
    _Alignas(128) _Atomic uint32_t done;
    uint64_t faults[MAX_CALLS];
} report;

/* One launch in flight. */
typedef struct flight {
    job *jobs; /* NULL when free; several, from as many lanes, if they were merged */
    report *host, *device;
    uint32_t awaited; /* the value of `done` that ends it */
    uint64_t launched_ns;
    double work, largest_work; /* of all its calls, and of one */
    int calls;
} flight;

/* What has been in flight beside a lane's oldest flight, in bytes of work. */
typedef struct rivals {
    double most;          /* at one time */
    double largest_calls; /* the most that one call of each rival came to, at one time */
    double launched_mark; /* scheduler.work_launched, less all that has been beside it */
} rivals;

struct lane {
    usage *usage;
    double weight;
    double served; /* GPU time received, over weight, on the scheduler's virtual clock */

    job *queue;
    flight flights[LANE_DEPTH]; /* a graph that signals its own end does so through flights[0] */
    int in_flight;
    uint64_t since_ns; /* when the oldest flight became that, or the errand began */
    rivals rivals;
    bool riding;  /* its job is part of another lane's merged launch */
    bool active;  /* it has jobs, queued or running */
    bool closing; /* JOB_CLOSE_LANE has arrived */
    struct lane *prev, *next;
    struct lane *running_prev, *running_next;
    doorbell *doorbells;

    /* The job that an errand's thread has. Nothing is in flight then, and what follows is that
     * thread's until it gives the job back. */
    job *errand;
    double errand_ns;       /* how long it may take; this one stays the device thread's */
    backend_stream *stream; /* made when first needed */
    stream_workspace workspace;
    workspace_size calls_need; /* the most that calls outside steps have needed */
    step *steps;
    struct sized_graph *spare_graphs; /* of sizes that their steps do not keep, by last use */
    int spare_calls;
    struct merge_state *merge;
};

/* How many calls the next pass over some weights may expect, and until when. */
typedef struct merge_memory {
    const char *weights;
    int expected;
    uint64_t until_ns;
} merge_memory;

struct scheduler {
    scheduler_setup setup;
    const backend *api;
    pthread_t thread;
    slab_mapping reports;
    int epoll_fd, wake_fd;

    /* Shared with other threads. */
    planner plans;
    errands errands;
    mailbox inbox, outbox;
    atomic_bool asleep, draining, drained, stopping;
    _Atomic uint64_t progress_due_ns; /* 0 while nothing is owed */

    lane *active;  /* a utlist list by prev and next */
    lane *running; /* those with a launch in flight, by running_prev and running_next */
    int running_count, errand_count;
    double work_in_flight, largest_calls_in_flight;
    double work_launched; /* since nothing was last in flight */
    double slowest_rate;  /* bytes of work a nanosecond; any slower is a stall */
    double virtual_now;
    uint64_t charged_ns; /* GPU time up to here has been charged to some lane */

    doorbell *hot_doorbells, *cold_doorbells;
    merge_memory merges[MERGE_MEMORIES];
};

/* Of a lane that has one in flight: the launch that the GPU is working on. */
static inline flight *oldest_flight(lane *l) {
    flight *a = &l->flights[0], *b = &l->flights[1];
    return a->jobs && (!b->jobs || a->launched_ns <= b->launched_ns) ? a : b;
}

/* NULL for a job that only copies, or whose step is not compiled yet. */
static inline const call_totals *totals_of(const job *j) {
    if (j->step) return j->compiled ? &j->compiled->totals : NULL;
    return j->calls ? &j->calls->totals : NULL;
}

/* Of a job that is ready and has calls. */
static inline const op_checked *first_call_of(const job *j) {
    return j->step ? &j->compiled->first : &j->calls->calls->checked;
}

#endif
