/* The device thread's loop: take jobs, poll doorbells and completions, launch, and rest. It spins
 * for a while after the last event, naps while long work runs, and otherwise sleeps. */
#include "daemon/device/scheduler.h"

#include "daemon/device/doorbells.h"
#include "daemon/device/lanes.h"
#include "daemon/device/stalls.h"
#include "proto/layout.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    POLLED_SLEEP_US = 2000,
    IDLE_POLLED_SLEEP_US = 20000, /* after IDLE_US: waking every 2 ms can take 2% of a core */
    IDLE_US = 1000000,
    SHORTEST_NAP_US = 20,
    LONGEST_NAP_US = 1000,
    WAKE_EVENTS = 64,
};

/* Bytes of work a nanosecond, far below what any kernel manages. */
#define SLOWEST_GPU_RATE 20.0
#define SLOWEST_CPU_RATE 0.001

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

static void wake(const scheduler *s) { eventfd_write(s->wake_fd, 1); }

void scheduler_submit(scheduler *s, job *j) {
    mailbox_put(&s->inbox, j);
    if (atomic_load(&s->asleep)) wake(s);
}

job *scheduler_collect(scheduler *s) { return mailbox_take(&s->outbox); }

static void run_errand(job *j, void *context) {
    lane_run_errand(context, j);
    scheduler_submit(context, j);
}

static bool on_cpu(const scheduler *s) { return strcmp(s->api->name, "cpu") == 0; }

static void promise_progress(scheduler *s, uint64_t now) {
    atomic_store_explicit(&s->progress_due_ns, stalls_due_ns(s, now), memory_order_relaxed);
}

uint64_t scheduler_overdue_ns(const scheduler *s, uint64_t now) {
    const uint64_t due = atomic_load_explicit(&s->progress_due_ns, memory_order_relaxed);
    return due && now > due ? now - due : 0;
}

/* False if `timeout_us` passed first; there is no limit if that is 0. */
static bool await_wake(scheduler *s, uint64_t timeout_us) {
    const struct timespec timeout = {.tv_nsec = (long)(timeout_us * NS_PER_US)};
    struct pollfd wait = {s->epoll_fd, POLLIN, 0};
    if (ppoll(&wait, 1, timeout_us ? &timeout : NULL, NULL) <= 0) return false;
    struct epoll_event events[WAKE_EVENTS];
    const int count = epoll_wait(s->epoll_fd, events, WAKE_EVENTS, 0);
    for (int i = 0; i < count; i++) {
        eventfd_t ignored;
        if (events[i].data.ptr)
            doorbell_woken(s, events[i].data.ptr, now_ns());
        else
            eventfd_read(s->wake_fd, &ignored);
    }
    return true;
}

static void await_wake_or_ring(scheduler *s, doorbell *polled) {
    for (uint64_t slept_us = 0;;) {
        const uint64_t nap_us = slept_us < IDLE_US ? POLLED_SLEEP_US : IDLE_POLLED_SLEEP_US;
        if (await_wake(s, nap_us) || doorbells_rang(s, polled)) return;
        slept_us += nap_us;
    }
}

/* Until there is something to do or `timeout_us` passes; without a limit if that is 0. */
static void sleep_for(scheduler *s, uint64_t timeout_us) {
    doorbell *polled = NULL;
    atomic_store(&s->asleep, true);
    if (!atomic_load(&s->inbox.filled) && doorbells_sleep(s, &polled)) {
        if (polled && !timeout_us)
            await_wake_or_ring(s, polled);
        else
            await_wake(s, timeout_us);
    }
    atomic_store(&s->asleep, false);
}

static void rest(scheduler *s, uint64_t quiet_us) {
    if (!s->active) {
        atomic_store_explicit(&s->progress_due_ns, 0, memory_order_relaxed);
        sleep_for(s, 0);
        return;
    }
    /* After a fault the signal never comes, so ask. */
    dcd_error error;
    if (s->running) exit_if_device_lost(s->api->stream_health(s->running->stream, &error), &error);
    const uint64_t nap_us = SHORTEST_NAP_US + quiet_us / 16;
    sleep_for(s, nap_us < LONGEST_NAP_US ? nap_us : LONGEST_NAP_US);
}

static bool take_jobs(scheduler *s, job *jobs) {
    job *j, *next;
    DL_FOREACH_SAFE (jobs, j, next) lane_enqueue(s, j);
    return jobs != NULL;
}

static void *device_thread(void *argument) {
    scheduler *s = argument;
    const bool crowded = on_cpu(s) || !has_cores_to_spin();
    uint64_t last_event = 0;
    while (!atomic_load(&s->stopping)) {
        const uint64_t now = now_ns();
        const bool draining = atomic_load(&s->draining);
        bool happened = lanes_poll(s, now);
        happened |= take_jobs(s, mailbox_take(&s->inbox));
        if (!draining) happened |= take_jobs(s, doorbells_poll(s, now));
        if (happened) promise_progress(s, now); /* a launch can hang too */
        happened |= lanes_dispatch(s, now);
        if (draining) atomic_store(&s->drained, !s->active);
        if (happened) {
            last_event = now_ns();
            promise_progress(s, last_event);
        } else if (now - last_event >= s->setup.settings->spin_us * NS_PER_US) {
            rest(s, (now - last_event) / NS_PER_US);
        } else if (crowded) {
            sched_yield();
        }
    }
    return NULL;
}

void scheduler_drain(scheduler *s) {
    atomic_store(&s->draining, true);
    wake(s);
}

bool scheduler_drained(const scheduler *s) { return atomic_load(&s->drained); }

static void scheduler_free(scheduler *s) {
    errands_stop(&s->errands);
    planner_destroy(&s->plans);
    if (s->reports.host) s->api->slab_destroy(&s->reports);
    close_fd(&s->epoll_fd);
    close_fd(&s->wake_fd);
    free(s);
}

static dcd_code scheduler_open(scheduler *s, dcd_error *error) {
    struct epoll_event event = {.events = EPOLLIN};
    TRY(errands_start(&s->errands, run_errand, s, error));
    s->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    s->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (s->epoll_fd < 0 || s->wake_fd < 0 ||
        epoll_ctl(s->epoll_fd, EPOLL_CTL_ADD, s->wake_fd, &event) != 0)
        return fail_errno(error, "cannot set up the device thread");
    const uint64_t unit = s->setup.device->slab_unit;
    const uint64_t bytes = (uint64_t)s->setup.lanes * LANE_DEPTH * sizeof(report);
    TRY(s->api->slab_create(MEMORY_HOST, round_up(bytes, unit), &s->reports, error));
    if (pthread_create(&s->thread, NULL, device_thread, s) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot start the device thread");
    pthread_setname_np(s->thread, "decoded-device");
    return DCD_OK;
}

dcd_code scheduler_start(const scheduler_setup *setup, scheduler **started, dcd_error *error) {
    scheduler *s = calloc(1, sizeof *s);
    if (!s) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the scheduler");
    s->setup = *setup;
    s->api = setup->api;
    s->slowest_rate = on_cpu(s) ? SLOWEST_CPU_RATE : SLOWEST_GPU_RATE;
    s->epoll_fd = s->wake_fd = -1;
    planner_init(&s->plans, s->api, setup->device, setup->settings->max_plans,
                 &setup->stats->plans);
    pthread_mutex_init(&s->inbox.lock, NULL);
    pthread_mutex_init(&s->outbox.lock, NULL);
    const dcd_code code = scheduler_open(s, error);
    if (code == DCD_OK)
        *started = s;
    else
        scheduler_free(s);
    return code;
}

void scheduler_stop(scheduler *s) {
    atomic_store(&s->stopping, true);
    wake(s);
    pthread_join(s->thread, NULL);
    scheduler_free(s);
}
