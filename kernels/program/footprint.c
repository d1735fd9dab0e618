#include "kernels/program/footprint.h"

#include "proto/layout.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

/* Past so many tensors in one stretch, it counts as solid. That keeps the time linear. */
enum { MOST_COMPARED = 256 };

typedef struct member {
    op_tensor tensor;
    struct member *prev, *next; /* in its stretch */
    struct member *older;       /* in the footprint */
} member;

/* Addresses from a first byte to a last, and the tensors whose spans they are. */
typedef struct stretch {
    uintptr_t start, end;
    member *members; /* the newest first */
} stretch;

static stretch stretch_of(const op_tensor *tensor) {
    const uintptr_t start = (uintptr_t)tensor->data;
    return (stretch){start, start + (uintptr_t)dcd_layout_span(&tensor->layout), NULL};
}

/* The first stretch that ends after `address`. */
static size_t find(const footprint *f, uintptr_t address) {
    size_t low = 0, high = f->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (f->stretches[middle].end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

bool footprint_meets(const footprint *f, const op_tensor *tensor) {
    const stretch own = stretch_of(tensor);
    int compared = 0;
    if (own.start == own.end) return false;
    for (size_t at = find(f, own.start); at < f->count && f->stretches[at].start < own.end; at++)
        for (const member *m = f->stretches[at].members; m; m = m->next)
            if (++compared > MOST_COMPARED ||
                layouts_overlap((uintptr_t)m->tensor.data, &m->tensor.layout, own.start,
                                &tensor->layout))
                return true;
    return false;
}

static bool make_room(footprint *f) {
    if (f->count < f->capacity) return true;
    const size_t capacity = 2 * f->capacity + 16;
    stretch *grown = realloc(f->stretches, capacity * sizeof *grown);
    if (!grown) return false;
    f->stretches = grown;
    f->capacity = capacity;
    return true;
}

dcd_code footprint_add(footprint *f, const op_tensor *tensor, dcd_error *error) {
    stretch added = stretch_of(tensor);
    if (added.start == added.end) return DCD_OK;
    member *m = make_room(f) ? malloc(sizeof *m) : NULL;
    if (!m) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a program");
    m->tensor = *tensor;
    LL_PREPEND2(f->members, m, older);
    DL_APPEND(added.members, m);

    const size_t first = find(f, added.start);
    size_t end = first;
    for (; end < f->count && f->stretches[end].start < added.end; end++) {
        added.start = MIN(added.start, f->stretches[end].start);
        added.end = MAX(added.end, f->stretches[end].end);
        DL_CONCAT(added.members, f->stretches[end].members);
    }
    memmove(f->stretches + first + 1, f->stretches + end, (f->count - end) * sizeof added);
    f->stretches[first] = added;
    f->count = f->count - (end - first) + 1;
    return DCD_OK;
}

void footprint_free(footprint *f) {
    member *m, *older;
    LL_FOREACH_SAFE2(f->members, m, older, older) free(m);
    free(f->stretches);
}
