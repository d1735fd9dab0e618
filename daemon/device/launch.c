#include "daemon/device/launch.h"

#include "daemon/device/builds.h"
#include "daemon/device/loss.h"

/* Up to this size, a kernel copies with less delay than the copy engine. */
enum { SMALL_COPY_BYTES = 64 << 10 };

static bool is_small(const copy_span *span) { return span->src && span->bytes <= SMALL_COPY_BYTES; }

static bool meet(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes) {
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static bool must_follow(const copy_span *later, const copy_span *earlier) {
    return meet(later->dst, later->bytes, earlier->dst, earlier->bytes) ||
           meet(later->src, later->bytes, earlier->dst, earlier->bytes) ||
           meet(later->dst, later->bytes, earlier->src, earlier->bytes);
}

/* How many of the spans, from the first on, can be one launch of copy_spans. */
static int count_together(const copy_span *spans, int count) {
    int together = 0;
    for (; together < count && together < MAX_COPY_SPANS && is_small(&spans[together]); together++)
        for (int earlier = 0; earlier < together; earlier++)
            if (must_follow(&spans[together], &spans[earlier])) return together;
    return together;
}

dcd_code launch_copies(scheduler *s, lane *l, copy_list copies, dcd_error *error) {
    for (int i = 0; i < copies.count;) {
        const copy_span *span = &copies.spans[i];
        const int together = count_together(span, copies.count - i);
        if (together)
            TRY(s->api->copy_spans(l->stream, span, together, error));
        else if (span->src)
            TRY(s->api->copy(l->stream, span->dst, span->src, span->bytes, error));
        else
            TRY(s->api->zero(l->stream, span->dst, span->bytes, error));
        i += together ? together : 1;
    }
    return DCD_OK;
}

static dcd_code launch_work(scheduler *s, lane *l, job *j, flight *f) {
    const launch_site site = {s->api, l->stream, &l->workspace, f->device->faults};
    TRY(launch_copies(s, l, j->before, &j->error));
    if (j->step)
        TRY(s->api->graph_launch(l->stream, j->compiled->graph, &j->error));
    else if (j->calls)
        TRY(call_list_launch(j->calls, &site, &j->failed_call, &j->error));
    return launch_copies(s, l, j->after, &j->error);
}

void launch_signal(scheduler *s, lane *l, flight *f) {
    dcd_error error;
    f->awaited = ALL_DONE;
    if (s->api->signal(l->stream, (uint32_t *)&f->device->done, ALL_DONE, &error) == DCD_OK) return;
    /* What was launched must still end before its memory can be let go. */
    exit_if_device_lost(s->api->stream_wait(l->stream, &error), &error);
    atomic_store(&f->host->done, ALL_DONE);
}

void launch_job(scheduler *s, lane *l, flight *f) {
    job *j = f->jobs;
    const dcd_code code = launch_work(s, l, j, f);
    exit_if_device_lost(code, &j->error);
    if (code == DCD_OK && j->step && !j->step->overlaps && j->after.count == 0)
        f->awaited = GRAPH_DONE;
    else
        launch_signal(s, l, f);
}

static void describe_fault(job *j, int call, uint64_t word) {
    if (j->error.code != DCD_OK) return;
    op_checked checked;
    j->failed_call = call;
    if (!j->step)
        op_fault_error(&j->calls->calls[call].checked, word, &j->error);
    else if (program_bind(j->step->program, call, j->sizes, NULL, &checked, &j->error) == DCD_OK)
        op_fault_error(&checked, word, &j->error);
}

dcd_code launch_profiled(scheduler *s, job *j) {
    lane *l = j->lane;
    const program *p = j->step->program;
    const launch_site site = build_site(s, j->step, l);
    dcd_code code = launch_copies(s, l, j->before, &j->error);
    if (code == DCD_OK)
        code =
            program_profile(p, j->sizes, &s->plans, &site, j->profile, &j->failed_call, &j->error);
    if (code == DCD_OK) code = launch_copies(s, l, j->after, &j->error);
    TRY(s->api->stream_wait(l->stream, &j->error));
    uint64_t word = 0;
    const int call = faults_take(build_faults(j->step, l), p->count, &word);
    if (call >= 0) describe_fault(j, call, word);
    return code;
}

void read_faults(lane *l, flight *f, job *j) {
    const call_totals *totals = totals_of(j);
    if (!totals) return;
    uint64_t word = 0;
    const bool merged = j->lane != l;
    uint64_t *words = j->step && !merged ? build_faults(j->step, l) : f->host->faults;
    const int call = faults_take(words, totals->calls, &word);
    if (call < 0) return;
    describe_fault(j, call, word);
    /* Two runs of one step share their words, so the fault may be the later one's. */
    for (int i = 0; i < LANE_DEPTH && j->step; i++) {
        job *later = l->flights[i].jobs;
        if (later && later->step == j->step) describe_fault(later, call, word);
    }
}
