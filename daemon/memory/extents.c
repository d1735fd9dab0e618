#include "daemon/memory/extents.h"

#include <stdlib.h>

static uint64_t end_of(const tree_node *range) { return range->key + range->value; }

static bool insert(extents *space, uint64_t begin, uint64_t end) {
    tree_node *range = malloc(sizeof *range);
    if (!range) return false;
    *range = (tree_node){.key = begin, .value = end - begin};
    tree_insert(&space->free, range);
    return true;
}

static void resize(extents *space, tree_node *range, uint64_t begin, uint64_t end) {
    range->key = begin;
    range->value = end - begin;
    tree_revalue(range);
    if (begin < end) return;
    tree_remove(&space->free, range);
    free(range);
}

bool extents_init(extents *space, uint64_t size) {
    *space = (extents){.size = size};
    return insert(space, 0, size);
}

void extents_destroy(extents *space) {
    while (space->free) resize(space, space->free, 0, 0);
}

bool extents_take(extents *space, uint64_t size, uint64_t *offset) {
    const tree_node *range = tree_first_worth(space->free, extent_bytes(size));
    if (!range) return false;
    *offset = range->key;
    return extents_take_at(space, *offset, size);
}

bool extents_take_at(extents *space, uint64_t offset, uint64_t size) {
    const uint64_t end = offset + extent_bytes(size);
    tree_node *range = tree_last_up_to(space->free, offset);
    if (!range || end > end_of(range)) return false;
    if (range->key == offset)
        resize(space, range, end, end_of(range));
    else if (end == end_of(range) || insert(space, end, end_of(range)))
        resize(space, range, range->key, offset);
    else
        return false;
    space->used += end - offset;
    return true;
}

void extents_give_back(extents *space, uint64_t offset, uint64_t size) {
    uint64_t end = offset + extent_bytes(size);
    space->used -= end - offset;
    tree_node *before = tree_last_up_to(space->free, offset);
    tree_node *after = tree_last_up_to(space->free, end);
    if (before && end_of(before) != offset) before = NULL;
    if (after && after->key != end) after = NULL;
    if (after) {
        end = end_of(after);
        resize(space, after, before ? end : offset, end);
    }
    if (before) resize(space, before, before->key, end);
    if (!before && !after) insert(space, offset, end); /* without memory, it stays unused */
}
