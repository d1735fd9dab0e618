/* What the parts of the device thread share. Only that thread touches it, except where noted. */
#ifndef DECODED_DAEMON_DEVICE_INTERNAL_H
#define DECODED_DAEMON_DEVICE_INTERNAL_H

#include "daemon/device/scheduler.h"

#include <pthread.h>
#include <utlist.h>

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
    double work;
} flight;

struct lane {
    backend_stream *stream; /* made when first needed */
    usage *usage;
    double weight;
    double served; /* GPU time received, over weight, on the scheduler's virtual clock */

    job *queue;
    flight flights[LANE_DEPTH]; /* a step's graph reports through flights[0] */
    int in_flight;
    uint64_t oldest_since_ns; /* when the oldest flight became that */
    double rival_work;        /* the most that has been in flight beside it since */
    bool riding;              /* its job is part of another lane's merged launch */
    bool active;              /* it has jobs, queued or running */
    struct lane *prev, *next;
    struct lane *running_prev, *running_next;

    step *steps;
    doorbell *doorbells;
    struct binding *bindings;
    uint64_t workspace_bytes;
    struct merge_state *merge;
};

/* How many calls the next pass over some weights may expect, and until when. */
typedef struct merge_memory {
    const char *weights;
    int expected;
    uint64_t until_ns;
} merge_memory;

typedef struct mailbox {
    pthread_mutex_t lock;
    job *jobs;
    atomic_bool filled;
} mailbox;

struct scheduler {
    scheduler_setup setup;
    const backend *api;
    pthread_t thread;
    slab_mapping reports;
    int epoll_fd, wake_fd;

    /* Shared with the loop thread. */
    mailbox inbox, outbox;
    atomic_bool asleep, draining, drained, stopping;
    _Atomic uint64_t progress_due_ns; /* 0 while nothing is owed */

    lane *active;  /* a utlist list by prev and next */
    lane *running; /* those with a launch in flight, by running_prev and running_next */
    int running_count;
    double work_in_flight;
    double slowest_rate; /* bytes of work a nanosecond; any slower is a stall */
    double virtual_now;
    uint64_t charged_ns; /* GPU time up to here has been charged to some lane */

    struct plan *plans, *idle_plans;
    uint64_t idle_plan_count;

    doorbell *hot_doorbells, *cold_doorbells;
    merge_memory merges[MERGE_MEMORIES];
};

/* ---- scheduler.c ---- */

/* Hands a job back to the loop thread, or answers its doorbell. */
void job_finish(scheduler *s, job *j);

/* ---- lanes.c: whose turn it is ---- */

void lane_enqueue(scheduler *s, job *j);
/* Of a lane that has one in flight: the launch that the GPU is working on. */
flight *oldest_flight(lane *l);
/* Each says whether anything happened. */
bool lanes_dispatch(scheduler *s, uint64_t now);
bool lanes_poll(scheduler *s, uint64_t now);
/* When the first launch must have ended, if the device works; `now` if none is in flight. */
uint64_t lanes_due_ns(scheduler *s, uint64_t now);

/* ---- launch.c: one job on the device ---- */

static inline const program *program_of(const job *j) {
    return j->step ? &j->step->program : j->program;
}
dcd_code lane_stream(scheduler *s, lane *l, dcd_error *error);
dcd_code launch_copies(scheduler *s, lane *l, copy_list copies, dcd_error *error);
/* These enqueue the flight's work and its signal. A job that fails to launch holds its error. */
void launch_job(scheduler *s, lane *l, flight *f);
void launch_signal(scheduler *s, lane *l, flight *f);
/* Once the flight is done: the first fault that it reported becomes the job's error. */
void read_faults(flight *f, job *j);
void count_job(scheduler *s, const job *j);
dcd_code step_build(scheduler *s, lane *l, step *st, int *failed_call, dcd_error *error);
void step_unbuild(scheduler *s, step *st);

/* ---- plans.c ---- */

/* A plan, with its workspace on one lane's stream. */
typedef struct binding binding;
/* The binding comes pinned, and stays valid until it is unpinned. */
dcd_code plan_bind(scheduler *s, lane *l, const op_checked *call, binding **bound,
                   dcd_error *error);
void plan_unpin(scheduler *s, binding *b);
dcd_code plan_launch(const scheduler *s, const binding *b, const op_checked *call, uint64_t *fault,
                     dcd_error *error);
void plans_forget_lane(scheduler *s, lane *l);
void plans_clear(scheduler *s);

/* ---- merge.c ---- */

/* Whether the job at the head of the lane should wait, so as to share a pass over its weights. */
bool merge_holds(const scheduler *s, const lane *l, uint64_t now);
/* Moves the jobs that can share the flight's pass from their lanes' queues into it. */
void merge_gather(scheduler *s, flight *f);
void merge_note_finished(scheduler *s, const flight *f, uint64_t now);

/* ---- merged_pass.c ---- */

typedef struct merge_state merge_state;
/* Whether the lane can lead a pass over these weights. It gets the scratch memory for that. */
bool merge_reserve(scheduler *s, lane *l, const gemv_shape *shape);
void merge_launch(scheduler *s, lane *l, flight *f);
void merge_forget_lane(scheduler *s, lane *l);

/* ---- doorbells.c ---- */

void doorbell_add(scheduler *s, lane *l, doorbell *d);
void doorbell_remove(scheduler *s, lane *l, doorbell *d);
bool doorbells_poll(scheduler *s, uint64_t now);
/* Finds the step of a ring whose turn has come. */
dcd_code doorbell_resolve(job *ring);
void doorbell_start(const job *ring);
void doorbell_answer(scheduler *s, doorbell *d);
void doorbell_woken(scheduler *s, doorbell *d, uint64_t now);
/* Tells every client that it must wake us. False if one has rung meanwhile. `*polled` gets the
 * list of those that a GPU stream rings, which cannot wake anyone. */
bool doorbells_sleep(scheduler *s, doorbell **polled);
bool doorbells_rang(scheduler *s, doorbell *polled);

#endif
