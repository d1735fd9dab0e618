/* The plan cache. A plan is keyed by an op and its shape, and holds the back end's choice of
 * kernel. Each lane that uses it has a binding, which holds the workspace for that lane's stream.
 *
 * Plans that nothing pins are kept in order of use, and the oldest go past --max-plans. Workspaces
 * are freed in stream order, so a plan may go while its last launch is still running. */
#include "daemon/device/internal.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct plan_key {
    op_id op;
    op_shape shape;
} plan_key;

typedef struct plan {
    plan_key key;
    op_plan choice;
    binding *bindings;
    int pins;
    UT_hash_handle hh;
    struct plan *prev, *next; /* among the idle */
} plan;

struct binding {
    plan *plan;
    lane *lane;
    void *workspace;
    int pins;
    UT_hash_handle hh;           /* in the lane, by the plan's key */
    struct binding *prev, *next; /* in the plan */
};

static void drop_binding(scheduler *s, binding *b) {
    const uint64_t bytes = b->plan->choice.workspace_bytes;
    if (b->workspace) s->api->scratch_free(b->lane->stream, b->workspace);
    b->lane->workspace_bytes -= bytes;
    count_down(&s->setup.stats->workspace_bytes, bytes);
    HASH_DEL(b->lane->bindings, b);
    DL_DELETE(b->plan->bindings, b);
    free(b);
}

static void drop_oldest_plan(scheduler *s) {
    plan *p = s->idle_plans;
    binding *b, *next;
    DL_FOREACH_SAFE (p->bindings, b, next) drop_binding(s, b);
    DL_DELETE(s->idle_plans, p);
    s->idle_plan_count--;
    HASH_DEL(s->plans, p); /* NOLINT(clang-analyzer-core.NullDereference): `p` is in it */
    count_down(&s->setup.stats->plans, 1);
    free(p);
}

static void pin_plan(scheduler *s, plan *p) {
    if (p->pins++ > 0) return;
    DL_DELETE(s->idle_plans, p);
    s->idle_plan_count--;
}

static void unpin_plan(scheduler *s, plan *p) {
    if (--p->pins > 0) return;
    DL_APPEND(s->idle_plans, p);
    if (++s->idle_plan_count <= s->setup.settings->max_plans) return;
    drop_oldest_plan(s);
    count_up(&s->setup.stats->plan_evictions, 1);
}

/* The plan comes pinned. */
static dcd_code find_plan(scheduler *s, const plan_key *key, plan **found, dcd_error *error) {
    plan *p;
    HASH_FIND(hh, s->plans, key, sizeof *key, p);
    count_up(p ? &s->setup.stats->plan_hits : &s->setup.stats->plan_misses, 1);
    if (p) {
        pin_plan(s, p);
        *found = p;
        return DCD_OK;
    }
    const op_kernel *kernel = s->api->kernels[key->op];
    if (!kernel)
        return fail(error, DCD_UNSUPPORTED, "the %s back end has no %s", s->api->name,
                    op_table[key->op].name);
    op_plan choice = {0};
    TRY(kernel->plan(s->setup.device, &key->shape, &choice, error));
    p = calloc(1, sizeof *p);
    if (!p) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a plan");
    memcpy(&p->key, key, sizeof *key);
    p->choice = choice;
    p->pins = 1;
    HASH_ADD(hh, s->plans, key, sizeof p->key, p);
    count_up(&s->setup.stats->plans, 1);
    *found = p;
    return DCD_OK;
}

/* Frees the lane's unpinned workspaces, oldest first, until it holds at most `bytes`. */
static void shrink_lane(scheduler *s, lane *l, uint64_t bytes) {
    binding *b, *next;
    HASH_ITER (hh, l->bindings, b, next) {
        if (l->workspace_bytes <= bytes) return;
        if (b->pins == 0 && b->workspace) drop_binding(s, b);
    }
}

static dcd_code add_binding(scheduler *s, lane *l, plan *p, binding **added, dcd_error *error) {
    const uint64_t bytes = p->choice.workspace_bytes, limit = s->setup.settings->max_workspace;
    if (bytes <= limit) shrink_lane(s, l, limit - bytes);
    if (l->workspace_bytes + bytes > limit)
        return fail(error, DCD_LIMIT,
                    "the call needs %" PRIu64 " bytes of workspace, the client holds %" PRIu64
                    ", and --max-workspace is %" PRIu64,
                    bytes, l->workspace_bytes, limit);
    binding *b = calloc(1, sizeof *b);
    if (!b) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a plan");
    const dcd_code code =
        bytes ? s->api->scratch_alloc(l->stream, bytes, &b->workspace, error) : DCD_OK;
    if (code != DCD_OK) {
        free(b);
        return code;
    }
    b->plan = p;
    b->lane = l;
    l->workspace_bytes += bytes;
    count_up(&s->setup.stats->workspace_bytes, bytes);
    HASH_ADD_KEYPTR(hh, l->bindings, &p->key, sizeof p->key, b);
    DL_APPEND(p->bindings, b);
    *added = b;
    return DCD_OK;
}

dcd_code plan_bind(scheduler *s, lane *l, const op_checked *call, binding **bound,
                   dcd_error *error) {
    plan_key key;
    memset(&key, 0, sizeof key);
    key.op = call->op;
    memcpy(&key.shape, &call->shape, sizeof key.shape);
    plan *p;
    TRY(find_plan(s, &key, &p, error));
    binding *b;
    HASH_FIND(hh, l->bindings, &key, sizeof key, b);
    const dcd_code code = b ? DCD_OK : add_binding(s, l, p, &b, error);
    if (code != DCD_OK) {
        unpin_plan(s, p);
        return code;
    }
    b->pins++;
    *bound = b;
    return DCD_OK;
}

void plan_unpin(scheduler *s, binding *b) {
    b->pins--;
    unpin_plan(s, b->plan);
}

dcd_code plan_launch(const scheduler *s, const binding *b, const op_checked *call, uint64_t *fault,
                     dcd_error *error) {
    op_context context = {.stream = b->lane->stream, .workspace = b->workspace};
    context.fault = fault;
    return s->api->kernels[call->op]->launch(&b->plan->choice, &call->args, &context, error);
}

void plans_forget_lane(scheduler *s, lane *l) {
    while (l->bindings) drop_binding(s, l->bindings);
}

void plans_clear(scheduler *s) {
    while (s->idle_plans) drop_oldest_plan(s);
}
