#include "kernels/program/ranges.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The first range that ends after `address`. */
static size_t find(const range_set *set, uintptr_t address) {
    size_t low = 0, high = set->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (set->ranges[middle].end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

bool ranges_meet(const range_set *set, range other) {
    const size_t at = find(set, other.start);
    return other.start < other.end && at < set->count && set->ranges[at].start < other.end;
}

dcd_code ranges_add(range_set *set, range added, dcd_error *error) {
    if (added.start == added.end) return DCD_OK;
    if (set->count == set->capacity) {
        const size_t capacity = 2 * set->capacity + 16;
        range *grown = realloc(set->ranges, capacity * sizeof *grown);
        if (!grown) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a program");
        set->ranges = grown;
        set->capacity = capacity;
    }
    const size_t first = find(set, added.start);
    size_t end = first;
    for (; end < set->count && set->ranges[end].start < added.end; end++)
        added =
            (range){MIN(added.start, set->ranges[end].start), MAX(added.end, set->ranges[end].end)};
    memmove(set->ranges + first + 1, set->ranges + end, (set->count - end) * sizeof added);
    set->ranges[first] = added;
    set->count = set->count - (end - first) + 1;
    return DCD_OK;
}

void ranges_free(range_set *set) { free(set->ranges); }
