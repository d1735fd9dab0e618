/* Runs a load's clients, each in a process of its own, and adds up their times.
 *
 * All clients set themselves up, start together and warm up. Then each counts the runs that end in
 * the same window of time, and at least one. */
#include "client/ctl/bench/bench.h"

#include <math.h>
#include <stdlib.h>

/* A bucket is 1/256 of its octave wide, up to 2^40 ns. */
enum { FRACTION_BITS = 8, BUCKETS = (40 - FRACTION_BITS + 1) << FRACTION_BITS };

#define LONGEST_WARM_UP_S 0.1

typedef struct member {
    process process;
    double calls_per_s;
    uint64_t counts[PARTS][BUCKETS];
} member;

typedef struct window {
    _Atomic uint64_t start_ns, end_ns; /* `end_ns` is set last */
    atomic_bool cancelled;
} window;

typedef struct crew {
    worker worker;
    scene scene;
    window *window;
    process *helper;
    member *members;
} crew;

static int bucket_of(uint64_t ns) {
    const int shift = ns >> FRACTION_BITS ? 63 - __builtin_clzll(ns) - FRACTION_BITS : 0;
    const int bucket = (shift << FRACTION_BITS) + (int)(ns >> shift);
    return bucket < BUCKETS ? bucket : BUCKETS - 1;
}

static double middle_us(int bucket) {
    const int shift = bucket >> FRACTION_BITS ? (bucket >> FRACTION_BITS) - 1 : 0;
    return ldexp(bucket - (shift << FRACTION_BITS) + 0.5, shift) / 1e3;
}

static void record(member *m, uint64_t total_ns, account spent) {
    m->counts[TOTAL][bucket_of(total_ns)]++;
    if (spent.queue_ns < 0 || spent.gpu_ns < 0) return;
    const uint64_t inside = (uint64_t)(spent.queue_ns + spent.gpu_ns);
    m->counts[QUEUE][bucket_of((uint64_t)spent.queue_ns)]++;
    m->counts[GPU][bucket_of((uint64_t)spent.gpu_ns)]++;
    m->counts[TRANSPORT][bucket_of(total_ns > inside ? total_ns - inside : 0)]++;
}

static dcd_code keep_running(worker *w, const window *when, member *m, dcd_error *error) {
    const path *way = w->load->path;
    const int depth = w->load->depth;
    const uint64_t start_ns = when->start_ns, end_ns = when->end_ns;
    uint64_t began[MAX_DEPTH] = {0}, last_end = now_ns(), counted = 0, counted_ns = 0;
    bool more = true;
    for (uint64_t started = 0, finished = 0; more || finished < started; finished++) {
        for (; more && started < finished + depth; started++) {
            began[started % depth] = now_ns();
            TRY(way->start(w, (int)(started % depth), error));
        }
        account spent = {-1, -1};
        TRY(way->finish(w, (int)(finished % depth), &spent, error));
        const uint64_t now = now_ns();
        if (more && now >= start_ns) {
            record(m, now - (way->paced ? last_end : began[finished % depth]), spent);
            counted++;
            counted_ns += now - last_end;
        }
        more = now < end_ns;
        last_end = now;
    }
    m->calls_per_s = 1e9 * (double)counted * w->load->calls / (double)counted_ns;
    return DCD_OK;
}

static dcd_code check_output(worker *w, dcd_error *error) {
    if (!w->load->path->fetch) return DCD_OK;
    TRY(w->load->path->fetch(w, error));
    const double worst = w->load->op->error(w->scene->host.tensors);
    return demo_verdict(w->load->op, worst, error);
}

/* The reference knows a state's first step alone. The other ops are checked after their last run,
 * which may have been merged. */
static dcd_code work(crew *c, member *m, dcd_error *error) {
    worker *w = &c->worker;
    const bool has_state = w->load->op->op == OP_GDN_DECODE;
    account spent;
    TRY(w->load->path->open(w, error));
    TRY(w->load->path->start(w, 0, error));
    TRY(w->load->path->finish(w, 0, &spent, error));
    if (has_state && w->load->calls == 1) TRY(check_output(w, error));
    m->process.ready = true;
    while (!c->window->end_ns) nap();
    if (c->window->cancelled) return DCD_OK;
    TRY(keep_running(w, c->window, m, error));
    return has_state ? DCD_OK : check_output(w, error);
}

static dcd_code member_body(process *self, void *context, dcd_error *error) {
    crew *c = context;
    const dcd_code code = work(c, (member *)self, error);
    c->worker.load->path->close(&c->worker);
    return code;
}

static dcd_code crew_start(crew *c, const target *daemon, const load *l, window *when,
                           dcd_error *error) {
    *c = (crew){.worker = {daemon, l, &c->scene, NULL, NULL},
                .window = when,
                .members = share(l->clients * sizeof(member))};
    scene_make(&c->scene, l->op, l->sizes);
    if (l->path == &echo_path || l->weights != OWN_WEIGHTS) {
        TRY(helper_start(l->path == &echo_path ? serve_echo : publish_weights, &c->worker,
                         &c->helper, error));
        c->worker.address = c->helper->text.text;
    }
    for (int i = 0; i < l->clients; i++)
        TRY(process_start(&c->members[i].process, member_body, c, error));
    for (int i = 0; i < l->clients; i++) TRY(process_await(&c->members[i].process, error));
    return DCD_OK;
}

/* Gives the first failure, which may be `code`. */
static dcd_code crew_join(crew *c, dcd_code code, dcd_error *error) {
    for (int i = 0; c->members && i < c->worker.load->clients; i++) {
        const dcd_code own = process_join(&c->members[i].process, code == DCD_OK ? error : NULL);
        if (code == DCD_OK) code = own;
    }
    return code;
}

static void crew_free(crew *c) {
    helper_stop(c->helper);
    scene_free(&c->scene);
    if (c->members) unshare_memory(c->members, c->worker.load->clients * sizeof(member));
}

static double percentile(const uint64_t *counts, double share_below) {
    uint64_t total = 0, seen = 0;
    for (int i = 0; i < BUCKETS; i++) total += counts[i];
    for (int i = 0; i < BUCKETS && total > 0; i++) {
        seen += counts[i];
        if ((double)seen >= share_below * (double)total) return middle_us(i);
    }
    return NAN;
}

static void add_up(const crew *c, result *found) {
    const member *end = c->members + c->worker.load->clients;
    *found = (result){0};
    for (const member *m = c->members; m < end; m++) found->calls_per_s += m->calls_per_s;
    for (int part = 0; part < PARTS; part++) {
        uint64_t *counts = allocate(BUCKETS, sizeof *counts);
        for (const member *m = c->members; m < end; m++)
            for (int i = 0; i < BUCKETS; i++) counts[i] += m->counts[part][i];
        found->parts[part] = (percentiles){percentile(counts, 0.5), percentile(counts, 0.9),
                                           percentile(counts, 0.99)};
        free(counts);
    }
}

dcd_code measure(const target *daemon, const load *measured, const load *background, double seconds,
                 result *found, dcd_error *error) {
    window *when = share(sizeof *when);
    crew front = {0}, back = {0};
    dcd_code code = crew_start(&front, daemon, measured, when, error);
    if (code == DCD_OK && background) code = crew_start(&back, daemon, background, when, error);
    when->cancelled = code != DCD_OK;
    when->start_ns = now_ns() + (uint64_t)(fmin(seconds / 4, LONGEST_WARM_UP_S) * 1e9);
    when->end_ns = when->start_ns + (uint64_t)(seconds * 1e9);
    code = crew_join(&back, crew_join(&front, code, error), error);
    if (code == DCD_OK) add_up(&front, found);
    crew_free(&back);
    crew_free(&front);
    unshare_memory(when, sizeof *when);
    return code;
}
