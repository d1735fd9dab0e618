#include "daemon/memory/extents.h"

#include <stdlib.h>
#include <utlist.h>

typedef struct free_range {
    uint64_t begin, end;
    struct free_range *prev, *next;
} free_range;

static uint64_t padded(uint64_t size) { return round_up(size ? size : 1, EXTENT_ALIGNMENT); }

/* Before `after`, or at the end if that is NULL. */
static bool insert(extents *space, free_range *after, uint64_t begin, uint64_t end) {
    free_range *range = malloc(sizeof *range);
    if (!range) return false;
    *range = (free_range){.begin = begin, .end = end};
    DL_PREPEND_ELEM(space->free, after, range);
    return true;
}

static void erase(extents *space, free_range *range) {
    DL_DELETE(space->free, range);
    free(range);
}

bool extents_init(extents *space, uint64_t size) {
    *space = (extents){.size = size};
    return insert(space, NULL, 0, size);
}

void extents_destroy(extents *space) {
    free_range *range, *next;
    DL_FOREACH_SAFE (space->free, range, next) free(range);
    space->free = NULL;
}

static bool cut(extents *space, free_range *range, uint64_t begin, uint64_t end) {
    if (range->begin < begin && !insert(space, range, range->begin, begin)) return false;
    range->begin = end;
    if (range->begin == range->end) erase(space, range);
    space->used += end - begin;
    return true;
}

bool extents_take(extents *space, uint64_t size, uint64_t *offset) {
    size = padded(size);
    if (size > space->size - space->used) return false;
    free_range *range;
    DL_FOREACH (space->free, range) {
        if (range->end - range->begin < size) continue;
        *offset = range->begin;
        return cut(space, range, range->begin, range->begin + size);
    }
    return false;
}

bool extents_take_at(extents *space, uint64_t offset, uint64_t size) {
    const uint64_t end = offset + padded(size);
    free_range *range;
    DL_FOREACH (space->free, range) {
        if (range->begin <= offset && end <= range->end) return cut(space, range, offset, end);
    }
    return false;
}

void extents_give_back(extents *space, uint64_t offset, uint64_t size) {
    const uint64_t end = offset + padded(size);
    space->used -= end - offset;
    free_range *before = NULL, *after = space->free;
    for (; after && after->begin < end; after = after->next) before = after;
    const bool joins_before = before && before->end == offset;
    const bool joins_after = after && after->begin == end;
    if (joins_before) before->end = joins_after ? after->end : end;
    if (joins_before && joins_after)
        erase(space, after);
    else if (joins_after)
        after->begin = offset;
    else if (!joins_before)
        insert(space, after, offset, end); /* without memory, it stays unused */
}
