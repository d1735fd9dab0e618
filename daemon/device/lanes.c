/* Fair queueing by GPU time.
 *
 * Every lane has a virtual time, `served`: the GPU time it has had, over its weight. The lane that
 * is furthest behind launches first, and a lane more than a slice ahead of it waits, so short calls
 * get their share beside long ones. A lane that was idle starts level with the rest.
 *
 * Launches overlap, so time is charged as seen from the host: each span in equal parts to the lanes
 * that had a launch running in it. */
#include "daemon/device/lanes.h"

#include "daemon/device/builds.h"
#include "daemon/device/doorbells.h"
#include "daemon/device/finish.h"
#include "daemon/device/launch.h"
#include "daemon/device/loss.h"
#include "daemon/device/merge.h"
#include "daemon/device/merged_pass.h"
#include "daemon/device/stalls.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_RUNNING_LANES = 4 };
#define SLICE_NS 100e3

static bool is_busy(const lane *l) { return l->in_flight > 0 || l->riding; }

static void retire_if_idle(scheduler *s, lane *l) {
    if (!l->active || l->queue || l->errand || is_busy(l)) return;
    DL_DELETE(s->active, l);
    l->active = false;
}

static void finish_queued(scheduler *s, job *j) {
    DL_DELETE(j->lane->queue, j);
    job_finish(s, j);
}

static void expire(job *j) {
    error_format(&j->error, DCD_EXPIRED, "the client was closed before this started");
}

/* The job is at the head of the queue, and the lane has nothing in flight. */
static void start_errand(scheduler *s, lane *l, uint64_t now) {
    l->errand = l->queue;
    DL_DELETE(l->queue, l->errand);
    s->errand_count++;
    stalls_note_errand(s, l, now);
    errands_post(&s->errands, l->errand);
}

void lane_run_errand(scheduler *s, job *j) {
    if (j->kind == JOB_REMOVE_STEP) {
        build_remove_step(s, j->lane, j->step);
    } else if (j->kind == JOB_CLOSE_LANE) {
        merge_forget_lane(s, j->lane);
        build_close_lane(s, j->lane);
    } else {
        dcd_code code = build_for(s, j);
        if (code == DCD_OK && j->profile) code = launch_profiled(s, j);
        exit_if_device_lost(code, &j->error);
    }
}

static void end_errand(scheduler *s, lane *l) {
    job *j = l->errand;
    l->errand = NULL;
    s->errand_count--;
    l->served = fmax(l->served, s->virtual_now);
    if (j->kind == JOB_CLOSE_LANE) {
        DL_DELETE(s->active, l);
        free(l);
        job_finish(s, j);
        return;
    }
    const bool to_run = j->kind == JOB_RUN && !j->profile;
    if (to_run && l->closing) expire(j);
    if (to_run && j->error.code == DCD_OK)
        DL_PREPEND(l->queue, j);
    else
        job_finish(s, j);
    retire_if_idle(s, l);
}

void lane_enqueue(scheduler *s, job *j) {
    lane *l = j->lane;
    if (j == l->errand) {
        end_errand(s, l);
        return;
    }
    if (j->kind == JOB_CLOSE_LANE) {
        l->closing = true;
        job *queued, *next;
        DL_FOREACH_SAFE (l->queue, queued, next) {
            if (queued->kind != JOB_RUN) continue;
            expire(queued);
            finish_queued(s, queued);
        }
    }
    j->error.code = DCD_OK;
    j->failed_call = -1;
    j->launched_ns = j->finished_ns = j->served_ns = 0;
    j->compiled = NULL;
    j->planned = j->ready = false;
    if (j->weight > 0) l->weight = j->weight;
    DL_APPEND(l->queue, j);
    if (l->active) return;
    l->active = true;
    l->served = fmax(l->served, s->virtual_now);
    DL_APPEND(s->active, l);
}

/* A job that changes the lane itself, which has nothing in flight. */
static void run_control(scheduler *s, job *j, uint64_t now) {
    lane *l = j->lane;
    if (j->kind == JOB_CLOSE_LANE)
        while (l->doorbells) doorbell_remove(s, l, l->doorbells);
    if (j->kind == JOB_ADD_STEP || j->kind == JOB_REMOVE_STEP || j->kind == JOB_CLOSE_LANE) {
        start_errand(s, l, now);
        return;
    }
    if (j->kind == JOB_RESTORE_STEP)
        HASH_ADD(hh, l->steps, number, sizeof j->step->number, j->step);
    if (j->kind == JOB_ADD_DOORBELL) doorbell_add(s, l, j->doorbell);
    if (j->kind == JOB_REMOVE_DOORBELL) doorbell_remove(s, l, j->doorbell);
    finish_queued(s, j);
    retire_if_idle(s, l);
}

/* Makes a run ready to launch, unless it needs an errand first. */
static dcd_code examine(scheduler *s, job *j, uint64_t now) {
    if (j->deadline_ns && now > j->deadline_ns)
        return fail(&j->error, DCD_DEADLINE, "not started within its deadline of %" PRIu64 " us",
                    (j->deadline_ns - j->arrived_ns) / NS_PER_US);
    if (j->ready) return DCD_OK;
    if (j->doorbell && !j->step) TRY(doorbell_resolve(j));
    const dcd_code code = build_find(s, j);
    exit_if_device_lost(code, &j->error);
    return code;
}

/* Deals with the head of the queue if it needs no launch, and says whether it did. */
static bool settle_head(scheduler *s, lane *l, uint64_t now) {
    job *j = l->queue;
    if (j->kind == JOB_RUN && examine(s, j, now) != DCD_OK) {
        finish_queued(s, j);
        retire_if_idle(s, l);
        return true;
    }
    if (j->ready || is_busy(l)) return false;
    if (j->kind == JOB_RUN)
        start_errand(s, l, now);
    else
        run_control(s, j, now);
    return true;
}

/* A second launch waits on the stream, where no deadline can stop it. */
static flight *free_flight(lane *l) {
    if (l->riding || (l->in_flight > 0 && l->queue->deadline_ns)) return NULL;
    const step *st = l->queue->step;
    if ((!st || st->overlaps) && !l->flights[1].jobs) return &l->flights[1];
    return l->flights[0].jobs ? NULL : &l->flights[0];
}

static void charge_until(scheduler *s, uint64_t now) {
    if (now <= s->charged_ns) return;
    lane *l;
    DL_FOREACH2 (s->running, l, running_next) {
        job *jobs = oldest_flight(l)->jobs, *j;
        int sharers;
        DL_COUNT(jobs, j, sharers);
        const double part = (double)(now - s->charged_ns) / s->running_count / sharers;
        DL_FOREACH (jobs, j) {
            j->lane->served += part / j->lane->weight;
            j->served_ns += (uint64_t)part;
        }
    }
    s->charged_ns = now;
}

/* For a lane that has a new oldest flight. */
static void append_running(scheduler *s, lane *l, uint64_t now) {
    stalls_note_oldest(s, l, now);
    DL_APPEND2(s->running, l, running_prev, running_next);
}

static void launch(scheduler *s, lane *l) {
    flight *f = free_flight(l);
    job *j = l->queue;
    DL_DELETE(l->queue, j);
    const uint64_t now = now_ns();
    charge_until(s, now);
    f->launched_ns = now;
    DL_APPEND(f->jobs, j);
    stalls_note_launch(s, f);
    if (l->in_flight++ == 0) {
        append_running(s, l, now);
        s->running_count++;
    }

    merge_gather(s, f);
    DL_FOREACH (f->jobs, j) {
        j->launched_ns = now;
        j->lane->riding = j->lane != l;
        if (j->doorbell) doorbell_start(j);
        if (j->launches) *j->launches = j->number;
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
        const bool has_work = l->queue && l->queue->ready && free_flight(l);
        const bool contends = has_work && (!best || l->served < best->served);
        const bool ready = contends && !merge_holds(s, l, now);
        if (ready || is_busy(l)) behind = fmin(behind, l->served);
        if (ready && (l->in_flight > 0 || s->running_count < MAX_RUNNING_LANES)) best = l;
    }
    if (isfinite(behind)) s->virtual_now = fmax(s->virtual_now, behind);
    return best && best->served <= behind + SLICE_NS ? best : NULL;
}

bool lanes_dispatch(scheduler *s, uint64_t now) {
    bool settled = false;
    lane *l, *next;
    DL_FOREACH_SAFE (s->active, l, next)
        while (l->queue && !l->errand && settle_head(s, l, now)) settled = true;
    l = choose(s, now);
    if (l) launch(s, l);
    return settled || l;
}

static void land(scheduler *s, lane *l, flight *f, uint64_t now) {
    charge_until(s, now);
    merge_note_finished(s, f, now);
    stalls_note_landing(s, f);
    DL_DELETE2(s->running, l, running_prev, running_next);
    job *jobs = f->jobs, *j, *next;
    f->jobs = NULL;
    if (--l->in_flight > 0)
        append_running(s, l, now);
    else
        s->running_count--;

    DL_FOREACH_SAFE (jobs, j, next) {
        lane *owner = j->lane;
        j->finished_ns = now;
        read_faults(l, f, j);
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
