/* First-fit allocation of ranges within a fixed size. Bookkeeping only: it touches no memory. */
#ifndef DECODED_DAEMON_MEMORY_EXTENTS_H
#define DECODED_DAEMON_MEMORY_EXTENTS_H

#include "proto/layout.h"

#include <stdbool.h>
#include <stdint.h>

enum { EXTENT_ALIGNMENT = 256 };

/* Sizes are rounded up to EXTENT_ALIGNMENT, and 0 counts as 1. */
typedef struct extents {
    struct free_range *free; /* sorted by offset */
    uint64_t size, used;
} extents;

bool extents_init(extents *space, uint64_t size);
void extents_destroy(extents *space);
bool extents_take(extents *space, uint64_t size, uint64_t *offset);
/* False unless exactly that range was free. */
bool extents_take_at(extents *space, uint64_t offset, uint64_t size);
void extents_give_back(extents *space, uint64_t offset, uint64_t size);

#endif
