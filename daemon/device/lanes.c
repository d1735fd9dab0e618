/* Whose turn it is: fair queueing by GPU time.
 *
 * Every lane has a virtual time, `served`: the GPU time it has had, over its weight. The lane that
 * is furthest behind launches first, and a lane more than a slice ahead of it waits, so short calls
 * get their share beside long ones. A lane that was idle starts level with the rest.
 *
 * Launches overlap, so time is charged as seen from the host: each span in equal parts to the lanes
 * that had a launch running in it. */
#include "daemon/device/internal.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_RUNNING_LANES = 4 };
#define SLICE_NS 100e3

lane *lane_create(scheduler *s, int slot, int weight, usage *counters) {
    lane *l = calloc(1, sizeof *l);
    if (!l) return NULL;
    l->usage = counters;
    l->weight = weight;
    for (int i = 0; i < LANE_DEPTH; i++) {
        const size_t index = (size_t)slot * LANE_DEPTH + (size_t)i;
        l->flights[i].host = (report *)s->reports.host + index;
        l->flights[i].device = (report *)s->reports.device + index;
    }
    return l;
}

static bool is_busy(const lane *l) { return l->in_flight > 0 || l->riding; }

static void retire_if_idle(scheduler *s, lane *l) {
    if (!l->active || l->queue || is_busy(l)) return;
    DL_DELETE(s->active, l);
    l->active = false;
}

static void finish_queued(scheduler *s, job *j) {
    DL_DELETE(j->lane->queue, j);
    job_finish(s, j);
}

void lane_enqueue(scheduler *s, job *j) {
    lane *l = j->lane;
    if (j->kind == JOB_CLOSE_LANE) {
        job *queued, *next;
        DL_FOREACH_SAFE (l->queue, queued, next) {
            if (queued->kind != JOB_RUN) continue;
            error_format(&queued->error, DCD_EXPIRED, "the client was closed before this started");
            finish_queued(s, queued);
        }
    }
    j->error.code = DCD_OK;
    j->failed_call = -1;
    j->launched_ns = j->finished_ns = 0;
    DL_APPEND(l->queue, j);
    if (l->active) return;
    l->active = true;
    l->served = fmax(l->served, s->virtual_now);
    DL_APPEND(s->active, l);
}

static void remove_step(scheduler *s, lane *l, step *st) {
    HASH_DEL(l->steps, st);
    step_unbuild(s, st);
}

static void close_lane(scheduler *s, lane *l) {
    while (l->doorbells) doorbell_remove(s, l, l->doorbells);
    while (l->steps) remove_step(s, l, l->steps);
    merge_forget_lane(s, l);
    plans_forget_lane(s, l);
    if (l->stream) s->api->stream_destroy(l->stream);
    DL_DELETE(s->active, l);
    free(l);
}

/* A job that changes the lane itself, which has nothing in flight. */
static void run_control(scheduler *s, job *j) {
    lane *l = j->lane;
    DL_DELETE(l->queue, j);
    if (j->kind == JOB_ADD_STEP)
        exit_if_device_lost(step_build(s, l, j->step, &j->failed_call, &j->error), &j->error);
    if ((j->kind == JOB_ADD_STEP && j->error.code == DCD_OK) || j->kind == JOB_RESTORE_STEP)
        HASH_ADD(hh, l->steps, number, sizeof j->step->number, j->step);
    if (j->kind == JOB_REMOVE_STEP) remove_step(s, l, j->step);
    if (j->kind == JOB_ADD_DOORBELL) doorbell_add(s, l, j->doorbell);
    if (j->kind == JOB_REMOVE_DOORBELL) doorbell_remove(s, l, j->doorbell);
    if (j->kind == JOB_CLOSE_LANE)
        close_lane(s, l);
    else
        retire_if_idle(s, l);
    job_finish(s, j);
}

/* Deals with the head of the queue if it needs no launch, and says whether it did. */
static bool settle_head(scheduler *s, lane *l, uint64_t now) {
    job *j = l->queue;
    if (j->kind != JOB_RUN) {
        if (is_busy(l)) return false;
        run_control(s, j);
        return true;
    }
    if (j->deadline_ns && now > j->deadline_ns)
        error_format(&j->error, DCD_DEADLINE, "not started within its deadline of %" PRIu64 " us",
                     (j->deadline_ns - j->arrived_ns) / NS_PER_US);
    else if (!j->doorbell || j->step || doorbell_resolve(j) == DCD_OK)
        return false;
    finish_queued(s, j);
    retire_if_idle(s, l);
    return true;
}

/* A second launch waits on the stream, where no deadline can stop it. */
static flight *free_flight(lane *l) {
    if (l->riding || (l->in_flight > 0 && l->queue->deadline_ns)) return NULL;
    if (!l->queue->step && !l->flights[1].jobs) return &l->flights[1];
    return l->flights[0].jobs ? NULL : &l->flights[0];
}

flight *oldest_flight(lane *l) {
    flight *a = &l->flights[0], *b = &l->flights[1];
    return a->jobs && (!b->jobs || a->launched_ns <= b->launched_ns) ? a : b;
}

static void charge_until(scheduler *s, uint64_t now) {
    if (now <= s->charged_ns) return;
    lane *l;
    DL_FOREACH2 (s->running, l, running_next) {
        const job *jobs = oldest_flight(l)->jobs, *j;
        int sharers;
        DL_COUNT(jobs, j, sharers);
        const double part = (double)(now - s->charged_ns) / s->running_count / sharers;
        DL_FOREACH (jobs, j) j->lane->served += part / j->lane->weight;
    }
    s->charged_ns = now;
}

/* For a lane that has a new oldest flight. */
static void append_running(scheduler *s, lane *l, uint64_t now) {
    l->oldest_since_ns = now;
    l->rival_work = 0;
    DL_APPEND2(s->running, l, running_prev, running_next);
}

static void launch(scheduler *s, lane *l) {
    flight *f = free_flight(l);
    job *j = l->queue;
    DL_DELETE(l->queue, j);
    if (lane_stream(s, l, &j->error) != DCD_OK) {
        job_finish(s, j);
        retire_if_idle(s, l);
        return;
    }
    const uint64_t now = now_ns();
    charge_until(s, now);
    f->launched_ns = now;
    f->work = program_of(j) ? program_of(j)->work : 0;
    s->work_in_flight += f->work;
    DL_APPEND(f->jobs, j);
    if (l->in_flight++ == 0) {
        append_running(s, l, now);
        s->running_count++;
    }

    merge_gather(s, f);
    DL_FOREACH (f->jobs, j) {
        j->launched_ns = now;
        j->lane->riding = j->lane != l;
        if (j->doorbell) doorbell_start(j);
    }
    atomic_store_explicit(&f->host->done, 0, memory_order_relaxed);
    if (f->jobs->next)
        merge_launch(s, l, f);
    else
        launch_job(s, l, f);
}

/* Only a lane that is being served, or wants to be, can make others wait for it. */
static lane *choose(scheduler *s, uint64_t now) {
    lane *l, *best = NULL;
    double behind = INFINITY;
    charge_until(s, now);
    DL_FOREACH (s->active, l) {
        const bool has_work = l->queue && l->queue->kind == JOB_RUN && free_flight(l);
        const bool contends = has_work && (!best || l->served < best->served);
        const bool ready = contends && !merge_holds(s, l, now);
        if (ready || is_busy(l)) behind = fmin(behind, l->served);
        if (ready && (l->in_flight > 0 || s->running_count < MAX_RUNNING_LANES)) best = l;
    }
    if (isfinite(behind)) s->virtual_now = fmax(s->virtual_now, behind);
    return best && best->served <= behind + SLICE_NS ? best : NULL;
}

/* Until the head of the queue needs a launch, or has to wait for one. */
static bool settle_heads(scheduler *s, lane *l, uint64_t now) {
    bool settled = false;
    for (bool last = false; !last && l->queue; settled = true) {
        last = l->queue->kind == JOB_CLOSE_LANE; /* which frees `l` */
        if (!settle_head(s, l, now)) break;
    }
    return settled;
}

bool lanes_dispatch(scheduler *s, uint64_t now) {
    bool settled = false;
    lane *l, *next;
    DL_FOREACH_SAFE (s->active, l, next) settled |= settle_heads(s, l, now);
    l = choose(s, now);
    if (l) launch(s, l);
    return settled || l;
}

static void land(scheduler *s, lane *l, flight *f, uint64_t now) {
    charge_until(s, now);
    merge_note_finished(s, f, now);
    s->work_in_flight -= f->work;
    DL_DELETE2(s->running, l, running_prev, running_next);
    if (--l->in_flight > 0)
        append_running(s, l, now);
    else if (--s->running_count == 0)
        s->work_in_flight = 0;

    job *jobs = f->jobs, *j, *next;
    f->jobs = NULL;
    DL_FOREACH_SAFE (jobs, j, next) {
        lane *owner = j->lane;
        j->finished_ns = now;
        read_faults(f, j);
        job_finish(s, j);
        owner->riding = false;
        retire_if_idle(s, owner);
    }
}

bool lanes_poll(scheduler *s, uint64_t now) {
    lane *l;
    DL_FOREACH2 (s->running, l, running_next) {
        flight *f = oldest_flight(l);
        if (atomic_load_explicit(&f->host->done, memory_order_acquire) != f->awaited) continue;
        land(s, l, f, now);
        return true;
    }
    return false;
}

/* Others' progress says nothing of a launch, so each has its own time. Every call of it may have to
 * wait for what runs beside it. */
uint64_t lanes_due_ns(scheduler *s, uint64_t now) {
    double due = s->running ? INFINITY : (double)now;
    lane *l;
    DL_FOREACH2 (s->running, l, running_next) {
        const flight *f = oldest_flight(l);
        const program *p = program_of(f->jobs);
        l->rival_work = fmax(l->rival_work, s->work_in_flight - f->work);
        const double work = f->work + l->rival_work * (p && p->count > 1 ? p->count : 1);
        due = fmin(due, (double)l->oldest_since_ns + work / s->slowest_rate);
    }
    return (uint64_t)fmin(due, 0x1p63);
}
