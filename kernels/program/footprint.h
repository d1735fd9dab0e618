/* The memory that some tensors take together. All zeros is an empty one. */
#ifndef DECODED_KERNELS_PROGRAM_FOOTPRINT_H
#define DECODED_KERNELS_PROGRAM_FOOTPRINT_H

#include "proto/ops/ops.h"

typedef struct footprint {
    struct stretch *stretches; /* in order, and apart */
    size_t count, capacity;
    struct member *members;
} footprint;

/* Layouts must be valid. */
dcd_code footprint_add(footprint *f, const op_tensor *tensor, dcd_error *error);
/* False only if no byte is shared. It tells apart slices that lie between each other's rows. */
bool footprint_meets(const footprint *f, const op_tensor *tensor);
void footprint_free(footprint *f);

#endif
