#include "daemon/device/stalls.h"

#include <math.h>

#define SLOWEST_COMPILE_NS 200e3 /* for each call */

void stalls_note_launch(scheduler *s, flight *f) {
    const call_totals *totals = totals_of(f->jobs);
    f->work = totals ? totals->work : 0;
    f->largest_work = totals ? totals->largest_work : 0;
    f->calls = totals && totals->calls > 1 ? totals->calls : 1;
    if (!s->running) s->work_in_flight = s->largest_calls_in_flight = s->work_launched = 0;
    s->work_in_flight += f->work;
    s->largest_calls_in_flight += f->largest_work;
    s->work_launched += f->work;
}

void stalls_note_landing(scheduler *s, const flight *f) {
    s->work_in_flight -= f->work;
    s->largest_calls_in_flight -= f->largest_work;
}

void stalls_note_oldest(const scheduler *s, lane *l, uint64_t now) {
    l->since_ns = now;
    l->rivals =
        (rivals){.launched_mark = s->work_launched - (s->work_in_flight - oldest_flight(l)->work)};
}

void stalls_note_errand(const scheduler *s, lane *l, uint64_t now) {
    const step *st = l->errand->step;
    l->since_ns = now;
    l->errand_ns = st ? SLOWEST_COMPILE_NS * st->program->count * (st->size_count + 1) : 0;
    if (st && l->errand->profile) l->errand_ns += st->program->work / s->slowest_rate;
}

/* A launch may have to wait for all that is in flight beside it. And each of its calls may have to
 * wait for one call of each rival, but not for more than the rivals have launched. */
static double work_before_end(const scheduler *s, lane *l) {
    const flight *f = oldest_flight(l);
    rivals *r = &l->rivals;
    r->most = fmax(r->most, s->work_in_flight - f->work);
    r->largest_calls = fmax(r->largest_calls, s->largest_calls_in_flight - f->largest_work);
    const double in_turns = fmin(f->calls * r->largest_calls, s->work_launched - r->launched_mark);
    return f->work + fmax(r->most, in_turns);
}

uint64_t stalls_due_ns(scheduler *s, uint64_t now) {
    double due = s->running || s->errand_count ? INFINITY : (double)now;
    lane *l;
    DL_FOREACH2 (s->running, l, running_next)
        due = fmin(due, (double)l->since_ns + work_before_end(s, l) / s->slowest_rate);
    if (s->errand_count == 0) return (uint64_t)fmin(due, 0x1p63);

    /* An errand waits for other errands' threads, and its memset for other lanes' kernels. */
    double own = 0, since = INFINITY;
    DL_FOREACH (s->active, l) {
        if (!l->errand) continue;
        own += l->errand_ns;
        since = fmin(since, (double)l->since_ns);
    }
    const double wait = s->running ? s->work_in_flight / s->slowest_rate : 0;
    return (uint64_t)fmin(fmin(due, since + own + wait), 0x1p63);
}
