/* What a call has to do at least, given what its index tensors really hold. */
#ifndef DECODED_KERNELS_PROGRAM_COST_H
#define DECODED_KERNELS_PROGRAM_COST_H

#include "proto/ops/ops.h"

typedef struct call_cost {
    double bytes, flops;
    int experts; /* how many its tokens chose; 0 for a call that does not choose */
} call_cost;

/* The i32 tensor whose values decide the cost, or -1. */
int cost_depends_on(const op_call *call);
/* `values` is a copy of the memory that this tensor spans. */
call_cost cost_of(const op_call *call, const op_checked *checked, const int32_t *values);

#endif
