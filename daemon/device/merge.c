/* Calls wait for each other in two cases only: while another client's pass over the same weights
 * is running, and for a few microseconds after a shared pass, whose clients are likely to be back
 * at once. Without the second, clients settle into two groups that take turns. A lone client meets
 * neither. */
#include "daemon/device/merge.h"

#include "daemon/device/merged_pass.h"

enum { RETURN_WAIT_US = 12 };

/* The job's GEMV, if it could share a pass. */
static const gemv_args *shareable(const scheduler *s, const job *j) {
    if (!j || !j->ready || s->setup.settings->no_merge) return NULL;
    if (!(j->step ? j->step->on_published_weights : j->on_published_weights)) return NULL;
    if (first_call_of(j)->empty) return NULL;
    const gemv_args *args = &first_call_of(j)->args.gemv;
    const gemv_shape *shape = &args->shape;
    const bool plain = shape->x_dtype != DCD_E2M1 && shape->l == 1 && !shape->routed;
    return plain && !gemv_is_fused(shape) && shape->x_aligned && shape->n < GEMV_MAX_TOKENS ? args
                                                                                            : NULL;
}

static bool same_operand(const operand *a, const operand *b) {
    return a->data == b->data && a->dtype == b->dtype &&
           memcmp(a->stride, b->stride, sizeof a->stride) == 0;
}

static bool same_pass(const gemv_args *a, const gemv_args *b) {
    return b && same_operand(&a->w, &b->w) && same_operand(&a->w_scale, &b->w_scale) &&
           same_operand(&a->alpha, &b->alpha) && same_operand(&a->bias, &b->bias) &&
           a->shape.m == b->shape.m && a->shape.k == b->shape.k &&
           a->shape.x_dtype == b->shape.x_dtype && a->shape.out_dtype == b->shape.out_dtype &&
           a->shape.blocked == b->shape.blocked && a->shape.w_dtype == b->shape.w_dtype &&
           a->shape.scale_rows == b->shape.scale_rows;
}

/* The call at the head of the lane's queue, if it could join the pass now. */
static const gemv_args *joiner(const scheduler *s, const lane *l, const gemv_args *pass) {
    const gemv_args *args = l->in_flight || l->riding ? NULL : shareable(s, l->queue);
    return same_pass(pass, args) ? args : NULL;
}

static size_t memory_slot(const gemv_args *args) {
    return ((uintptr_t)args->w.data * 0x9e3779b97f4a7c15U >> 32) % MERGE_MEMORIES;
}

bool merge_holds(const scheduler *s, const lane *l, uint64_t now) {
    const gemv_args *args = shareable(s, l->queue);
    if (!args) return false;
    lane *other;
    int calls = 0, tokens = 0;
    DL_FOREACH (s->active, other) {
        const gemv_args *waiting = joiner(s, other, args);
        calls += waiting != NULL;
        tokens += waiting ? waiting->shape.n : 0;
        if (tokens >= GEMV_MAX_TOKENS) return l->in_flight > 0; /* a full pass waits for nobody */
    }
    DL_FOREACH2 (s->running, other, running_next) {
        const job *running = oldest_flight(other)->jobs; /* a later one may be far off */
        if (!same_pass(args, shareable(s, running))) continue;
        if (other != l || running->next || calls > 0) return true;
    }
    const merge_memory *memory = &s->merges[memory_slot(args)];
    return memory->weights == args->w.data && now < memory->until_ns && calls < memory->expected;
}

void merge_note_finished(scheduler *s, const flight *f, uint64_t now) {
    const gemv_args *args = shareable(s, f->jobs);
    if (!args) return;
    const job *j;
    const lane *l;
    int expected;
    DL_COUNT(f->jobs, j, expected);
    DL_FOREACH (s->active, l) expected += joiner(s, l, args) != NULL;
    if (expected > 1)
        s->merges[memory_slot(args)] =
            (merge_memory){args->w.data, expected, now + RETURN_WAIT_US * NS_PER_US};
}

void merge_gather(scheduler *s, flight *f) {
    const gemv_args *pass = shareable(s, f->jobs);
    /* Behind other work of this lane, the rest would wait for work that is not theirs. */
    if (!pass || f->jobs->lane->in_flight > 1) return;
    int tokens = pass->shape.n;
    lane *l;
    DL_FOREACH (s->active, l) {
        const gemv_args *args = joiner(s, l, pass);
        if (!args || tokens + args->shape.n > GEMV_MAX_TOKENS) continue;
        if (!merge_reserve(s, f->jobs->lane, &pass->shape)) return;
        job *j = l->queue;
        tokens += args->shape.n;
        DL_DELETE(l->queue, j);
        DL_APPEND(f->jobs, j);
    }
}
