/* Doorbells that rang lately are hot, and are read on every turn of the device thread. The cold
 * ones are read a few a turn, so a call's cost does not grow with the number of idle clients.
 * Of what a client writes, only the step's number, its sizes and its deadline are acted on, and
 * each is read once. */
#include "daemon/device/doorbells.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HOT_US = 2000, COLD_PER_TURN = 4 };

static doorbell **list_of(scheduler *s, const doorbell *d) {
    return d->hot ? &s->hot_doorbells : &s->cold_doorbells;
}

static void move_to_back(scheduler *s, doorbell *d, bool hot) {
    DL_DELETE(*list_of(s, d), d);
    d->hot = hot;
    DL_APPEND(*list_of(s, d), d);
}

static void make_hot(scheduler *s, doorbell *d, uint64_t now) {
    d->active_ns = now;
    move_to_back(s, d, true);
}

static uint32_t clamped(uint64_t ns) { return ns < UINT32_MAX ? (uint32_t)ns : UINT32_MAX; }

void doorbell_answer(scheduler *s, doorbell *d) {
    doorbell_page *page = d->page;
    const job *ring = &d->ring;
    const uint64_t queued = ring->launched_ns ? ring->launched_ns - ring->arrived_ns : 0;
    atomic_store_explicit(&page->queue_ns, clamped(queued), memory_order_relaxed);
    atomic_store_explicit(&page->gpu_ns, clamped(ring->finished_ns - ring->launched_ns),
                          memory_order_relaxed);
    if (ring->error.code != DCD_OK) {
        count_up(&ring->lane->usage->errors[ring->error.code], 1);
        count_up(&s->setup.errors[ring->error.code], 1);
    }
    if (ring->error.code != DCD_OK && !atomic_load(&page->failed)) {
        page->call = ring->failed_call;
        snprintf(page->code, sizeof page->code, "%s", dcd_code_name(ring->error.code));
        snprintf(page->message, sizeof page->message, "%s", ring->error.message);
        atomic_store(&page->failed, 1);
    }
    atomic_store_explicit(&page->tokens, 0, memory_order_relaxed);
    atomic_store_explicit(&page->sequences, 0, memory_order_relaxed);
    /* In this order, a crash in between can cost a false outcome_unknown but never a second run. */
    atomic_store(&page->step, 0);
    atomic_store_explicit(&page->started, 0, memory_order_release);
    if (atomic_load(&page->waiting))
        syscall(SYS_futex, &page->step, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    d->rung_step = 0;
}

static void refuse(scheduler *s, doorbell *d, dcd_code code, const char *message) {
    d->ring.launched_ns = d->ring.finished_ns = 0;
    d->ring.failed_call = -1;
    error_format(&d->ring.error, code, "%s", message);
    doorbell_answer(s, d);
}

void doorbell_add(scheduler *s, lane *l, doorbell *d) {
    /* Edge-triggered: a client that floods or closes its end cannot keep the thread from sleeping
     * without spending its own time on it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = d};
    if (epoll_ctl(s->epoll_fd, EPOLL_CTL_ADD, d->wake_fd, &event) != 0)
        atomic_store(&d->page->polled, 1);
    d->ring = (job){.kind = JOB_RUN, .lane = l, .doorbell = d};
    DL_APPEND2(l->doorbells, d, lane_prev, lane_next);
    DL_APPEND(*list_of(s, d), d);
    const bool rung = atomic_load(&d->page->step), started = atomic_load(&d->page->started);
    if (!rung || started) d->unheard_since_ns = 0;
    if (rung && started)
        refuse(s, d, DCD_OUTCOME_UNKNOWN, "the engine ended while this step was running");
    if (started) atomic_store(&d->page->started, 0);
}

void doorbell_remove(scheduler *s, lane *l, doorbell *d) {
    if (d->rung_step) DL_DELETE(l->queue, &d->ring);
    if (atomic_load(&d->page->step)) refuse(s, d, DCD_BAD_HANDLE, "the doorbell was closed");
    epoll_ctl(s->epoll_fd, EPOLL_CTL_DEL, d->wake_fd, NULL);
    DL_DELETE2(l->doorbells, d, lane_prev, lane_next);
    DL_DELETE(*list_of(s, d), d);
}

static bool take_ring(scheduler *s, doorbell *d, uint64_t now, job **rings) {
    doorbell_page *page = d->page;
    if (atomic_load_explicit(&page->asleep, memory_order_relaxed)) atomic_store(&page->asleep, 0);
    if (d->rung_step) return false;
    d->rung_step = atomic_load_explicit(&page->step, memory_order_acquire);
    if (!d->rung_step) return false;
    const uint64_t deadline_us = atomic_load_explicit(&page->deadline_us, memory_order_relaxed);
    d->ring.step = NULL;
    d->ring.sizes = (dcd_sizes){atomic_load_explicit(&page->tokens, memory_order_relaxed),
                                atomic_load_explicit(&page->sequences, memory_order_relaxed)};
    d->ring.arrived_ns = d->unheard_since_ns ? d->unheard_since_ns : now;
    d->ring.deadline_ns = deadline_us ? d->ring.arrived_ns + deadline_us * NS_PER_US : 0;
    d->unheard_since_ns = 0;
    d->active_ns = now;
    DL_APPEND(*rings, &d->ring);
    count_up(&s->setup.stats->doorbell_runs, 1);
    return true;
}

job *doorbells_poll(scheduler *s, uint64_t now) {
    job *rings = NULL;
    doorbell *d, *next;
    DL_FOREACH_SAFE (s->hot_doorbells, d, next) {
        take_ring(s, d, now, &rings);
        if (!d->rung_step && now - d->active_ns > HOT_US * NS_PER_US) move_to_back(s, d, false);
    }
    for (int i = 0; i < COLD_PER_TURN && s->cold_doorbells; i++) {
        d = s->cold_doorbells;
        move_to_back(s, d, take_ring(s, d, now, &rings));
    }
    return rings;
}

/* Until the client clears the failure, rings that were queued on a stream must not build on it. */
static bool is_torn(const doorbell_page *page) {
    return atomic_load(&page->failed) &&
           strncmp(page->code, dcd_code_name(DCD_OUTCOME_UNKNOWN), sizeof page->code) == 0;
}

dcd_code doorbell_resolve(job *ring) {
    if (is_torn(ring->doorbell->page))
        return fail(&ring->error, DCD_OUT_OF_ORDER, "an earlier ring's outcome is unknown");
    const uint32_t number = ring->doorbell->rung_step;
    HASH_FIND(hh, ring->lane->steps, &number, sizeof number, ring->step);
    if (ring->step) return program_require_sizes(ring->step->program, ring->sizes, &ring->error);
    return fail(&ring->error, DCD_BAD_HANDLE, "this client has no step %u", number);
}

void doorbell_start(const job *ring) { atomic_store(&ring->doorbell->page->started, 1); }

void doorbell_woken(scheduler *s, doorbell *d, uint64_t now) {
    char bytes[4096];
    recv(d->wake_fd, bytes, sizeof bytes, MSG_DONTWAIT);
    make_hot(s, d, now);
}

static bool make_hot_if_rung(scheduler *s, doorbell *d) {
    if (d->rung_step || !atomic_load(&d->page->step)) return false;
    make_hot(s, d, now_ns());
    return true;
}

bool doorbells_sleep(scheduler *s, doorbell **polled) {
    if (atomic_load(&s->draining)) return true;
    doorbell *const lists[] = {s->hot_doorbells, s->cold_doorbells};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        doorbell *d;
        DL_FOREACH (lists[i], d) {
            if (!atomic_load(&d->page->asleep)) atomic_store(&d->page->asleep, 1);
            if (atomic_load(&d->page->polled)) LL_PREPEND2(*polled, d, polled_next);
            if (make_hot_if_rung(s, d)) return false;
        }
    }
    return true;
}

bool doorbells_rang(scheduler *s, doorbell *polled) {
    for (doorbell *d = polled; d; d = d->polled_next)
        if (make_hot_if_rung(s, d)) return true;
    return false;
}
