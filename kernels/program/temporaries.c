#include "kernels/program/temporaries.h"

#include "proto/layout.h"

#include <stdlib.h>
#include <sys/param.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

enum { ALIGNMENT = 256, MAX_ALIVE = 1024 };

typedef struct temporary {
    uint16_t number;
    int first, last; /* calls */
    uint64_t bytes, offset;
    uint64_t written, written_from, written_to; /* the sum of all writes, and their bounds */
    struct temporary *above;                    /* among the living, by offset */
    UT_hash_handle hh;
} temporary;

static temporary *find(const temporary_table *table, uint16_t number) {
    temporary *found;
    HASH_FIND(hh, table->all, &number, sizeof number, found);
    return found;
}

static uint64_t end_of(const op_tensor *part) {
    return (uintptr_t)part->data + (uint64_t)dcd_layout_span(&part->layout);
}

/* Repeated rows count once. */
static uint64_t distinct_bytes(dcd_layout layout) {
    for (int axis = 0; axis < layout.ndim; axis++)
        if (layout.strides[axis] == 0) layout.shape[axis] = MIN(layout.shape[axis], 1);
    return (uint64_t)MIN(layout_bytes(&layout), dcd_layout_span(&layout));
}

bool temporaries_may_hold(const temporary_table *table, uint16_t number, const op_tensor *part) {
    const temporary *t = find(table, number);
    return t && distinct_bytes(part->layout) <= t->written &&
           (uintptr_t)part->data >= t->written_from && end_of(part) <= t->written_to;
}

dcd_code temporaries_note(temporary_table *table, uint16_t number, int call, const op_tensor *part,
                          bool writes, dcd_error *error) {
    temporary *t = find(table, number);
    if (!t) {
        t = calloc(1, sizeof *t);
        if (t) {
            t->number = number;
            t->first = call;
            t->written_from = UINT64_MAX;
            HASH_ADD(hh, table->all, number, sizeof number, t);
        }
        if (!t || !t->hh.tbl) {
            free(t);
            return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a temporary");
        }
    }
    t->last = call;
    t->bytes = MAX(t->bytes, round_up(end_of(part), ALIGNMENT));
    if (!writes) return DCD_OK;
    t->written += distinct_bytes(part->layout);
    t->written_from = MIN(t->written_from, (uintptr_t)part->data);
    t->written_to = MAX(t->written_to, end_of(part));
    return DCD_OK;
}

/* Takes out those whose lives ended before `call`, and counts the rest. */
static int bury(temporary **living, int call) {
    int count = 0;
    while (*living) {
        if ((*living)->last < call) {
            *living = (*living)->above;
        } else {
            living = &(*living)->above;
            count++;
        }
    }
    return count;
}

/* In the lowest gap that is large enough. */
static void place(temporary **living, temporary *t) {
    for (; *living && (*living)->offset < t->offset + t->bytes; living = &(*living)->above)
        t->offset = (*living)->offset + (*living)->bytes;
    t->above = *living;
    *living = t;
}

dcd_code temporaries_lay_out(temporary_table *table, uint64_t *bytes, dcd_error *error) {
    temporary *living = NULL;
    *bytes = 0;
    for (temporary *t = table->all; t; t = t->hh.next) {
        if (bury(&living, t->first) >= MAX_ALIVE)
            return fail(error, DCD_LIMIT, "more than %d temporaries are alive at call %d",
                        MAX_ALIVE, t->first);
        place(&living, t);
        *bytes = MAX(*bytes, t->offset + t->bytes);
    }
    return DCD_OK;
}

uint64_t temporaries_offset(const temporary_table *table, uint16_t number) {
    return find(table, number)->offset;
}

void temporaries_free(temporary_table *table) {
    temporary *t = table->all;
    HASH_CLEAR(hh, table->all);
    while (t) {
        temporary *next = t->hh.next;
        free(t);
        t = next;
    }
}
