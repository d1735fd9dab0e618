#include "kernels/program/planner.h"

#include <stdlib.h>
#include <utlist.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

typedef struct plan_key {
    op_id op;
    op_shape shape;
} plan_key;

typedef struct cached_plan {
    plan_key key;
    op_plan plan;
    UT_hash_handle hh;
    struct cached_plan *prev, *next;
} cached_plan;

void planner_init(planner *p, const backend *api, const device_info *device, uint64_t most,
                  plan_counts *counts) {
    *p = (planner){.api = api, .device = device, .most = most, .counts = counts};
    pthread_mutex_init(&p->lock, NULL);
}

static void drop_oldest(planner *p) {
    cached_plan *oldest = p->by_use;
    DL_DELETE(p->by_use, oldest);
    HASH_DEL(p->plans, oldest); /* NOLINT(clang-analyzer-core.NullDereference): it is in there */
    p->counts->cached--;
    free(oldest);
}

void planner_destroy(planner *p) {
    while (p->by_use) drop_oldest(p);
    pthread_mutex_destroy(&p->lock);
}

static bool recall(planner *p, const plan_key *key, op_plan *plan) {
    cached_plan *cached;
    HASH_FIND(hh, p->plans, key, sizeof *key, cached);
    if (!cached) return false;
    DL_DELETE(p->by_use, cached);
    DL_APPEND(p->by_use, cached);
    *plan = cached->plan;
    return true;
}

/* A plan that finds no room is made again next time. */
static void remember(planner *p, const plan_key *key, const op_plan *plan) {
    cached_plan *cached = calloc(1, sizeof *cached);
    if (!cached) return;
    memcpy(&cached->key, key, sizeof *key);
    cached->plan = *plan;
    HASH_ADD(hh, p->plans, key, sizeof cached->key, cached);
    if (!cached->hh.tbl) {
        free(cached);
        return;
    }
    DL_APPEND(p->by_use, cached);
    if (++p->counts->cached <= p->most) return;
    drop_oldest(p);
    p->counts->evictions++;
}

/* Planning can load a kernel, which is slow, so it is done without the lock. */
dcd_code planner_find(planner *p, const op_checked *call, op_plan *plan, dcd_error *error) {
    plan_key key;
    memset(&key, 0, sizeof key);
    key.op = call->op;
    memcpy(&key.shape, &call->shape, sizeof key.shape);
    pthread_mutex_lock(&p->lock);
    const bool known = recall(p, &key, plan);
    pthread_mutex_unlock(&p->lock);
    ++*(known ? &p->counts->hits : &p->counts->misses);
    if (known) return DCD_OK;

    *plan = (op_plan){0};
    TRY(p->api->kernels[call->op]->plan(p->device, &key.shape, plan, error));
    pthread_mutex_lock(&p->lock);
    if (!recall(p, &key, plan)) remember(p, &key, plan);
    pthread_mutex_unlock(&p->lock);
    return DCD_OK;
}
