/* Which cache rows each query of an attention call sees. */
#ifndef DECODED_KERNELS_CPU_ATTENTION_REQUESTS_H
#define DECODED_KERNELS_CPU_ATTENTION_REQUESTS_H

#include "kernels/cpu/kernel.h"

enum { NO_ROW = -1, NO_REQUEST = -1 };

/* An offender has a length of 0, which gives the outputs that it must have. */
typedef struct kv_range {
    int64_t first_entry; /* CSR only */
    int64_t length;      /* in rows; in entries for top-k */
} kv_range;

/* The arrays lie in the call's workspace. */
typedef struct attention_requests {
    const cpu_call *call;
    const attention_args *args;
    kv_range *ranges; /* [B] */
    int32_t *offsets; /* [B + 1] */
    int32_t *owners;  /* [T] each token's request, or NO_REQUEST */
} attention_requests;

uint64_t requests_workspace(const attention_shape *shape);
/* Checks every index, and reports a bad one. */
attention_requests read_requests(const cpu_call *call, const attention_args *args);

/* May be 0 or negative. */
int64_t visible_rows(const attention_requests *all, int64_t request, int64_t token);
/* The cache row at `position` of what the query sees, or NO_ROW. False for a bad index, which the
 * client can have written since read_requests. */
bool find_row(const attention_requests *all, int64_t request, int64_t token, int64_t position,
              int64_t *row);

#endif
