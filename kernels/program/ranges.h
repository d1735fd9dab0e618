/* A set of addresses. All zeros is the empty one. */
#ifndef DECODED_KERNELS_PROGRAM_RANGES_H
#define DECODED_KERNELS_PROGRAM_RANGES_H

#include "proto/error.h"

typedef struct range {
    uintptr_t start, end;
} range;

typedef struct range_set {
    range *ranges; /* in order, and apart */
    size_t count, capacity;
} range_set;

dcd_code ranges_add(range_set *set, range added, dcd_error *error);
bool ranges_meet(const range_set *set, range other);
void ranges_free(range_set *set);

#endif
