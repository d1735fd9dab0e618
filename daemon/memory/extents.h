/* First-fit allocation of ranges within a fixed size. Bookkeeping only: it touches no memory. */
#ifndef DECODED_DAEMON_MEMORY_EXTENTS_H
#define DECODED_DAEMON_MEMORY_EXTENTS_H

#include "daemon/tree.h"
#include "proto/layout.h"

enum { EXTENT_ALIGNMENT = 256 };

/* What a range of that size takes. */
static inline uint64_t extent_bytes(uint64_t size) {
    return round_up(size ? size : 1, EXTENT_ALIGNMENT);
}

typedef struct extents {
    tree_node *free; /* ranges: the key is the offset, and the value the size */
    uint64_t size, used;
} extents;

bool extents_init(extents *space, uint64_t size);
void extents_destroy(extents *space);
bool extents_take(extents *space, uint64_t size, uint64_t *offset);
/* False unless exactly that range was free. */
bool extents_take_at(extents *space, uint64_t offset, uint64_t size);
void extents_give_back(extents *space, uint64_t offset, uint64_t size);

#endif
