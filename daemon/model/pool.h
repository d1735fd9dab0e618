/* Numbered things that sequences hold and share: a model's pages, or its state slots. */
#ifndef DECODED_DAEMON_MODEL_POOL_H
#define DECODED_DAEMON_MODEL_POOL_H

#include "proto/error.h"

enum { NONE = -1 };

typedef struct unit_pool {
    int32_t count, free_count;
    int32_t *holders; /* of each unit */
    int32_t *free;    /* a stack */
} unit_pool;

dcd_code units_create(unit_pool *p, int32_t count, dcd_error *error);
void units_destroy(unit_pool *p);

/* One must be free. */
static inline int32_t unit_take(unit_pool *p) {
    const int32_t unit = p->free[--p->free_count];
    p->holders[unit] = 1;
    return unit;
}

/* These three also take NONE. */
static inline int32_t unit_share(unit_pool *p, int32_t unit) {
    if (unit != NONE) p->holders[unit]++;
    return unit;
}

static inline void unit_release(unit_pool *p, int32_t *unit) {
    if (*unit != NONE && --p->holders[*unit] == 0) p->free[p->free_count++] = *unit;
    *unit = NONE;
}

static inline bool unit_is_private(const unit_pool *p, int32_t unit) {
    return unit != NONE && p->holders[unit] == 1;
}

#endif
