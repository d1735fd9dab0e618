/* Checks a call too large for the reference: parts of it are copied to the host as small calls. */
#ifndef DECODED_BENCH_SAMPLES_H
#define DECODED_BENCH_SAMPLES_H

#include "tests/bench/workload.h"

/* After one call on the last set; see bench_check. Also fails on an output that is not finite. */
dcd_code verify(workload *work, double allowed, double *worst, dcd_error *error);

/* Waits for the stream. */
dcd_code download(const testbed *bed, void *dst, const void *src, uint64_t bytes, dcd_error *error);

/* These give `call` a host copy of the last set's tensor: all of it, a range of its first axis, a
 * range of its second axis under one entry of the first, or the named entries of its first axis.
 * The first three leave an absent tensor absent. */
dcd_code take_all(workload *work, op_call *call, int tensor, dcd_error *error);
dcd_code take_range(workload *work, op_call *call, int tensor, int64_t first, int64_t count,
                    dcd_error *error);
dcd_code take_inner_range(workload *work, op_call *call, int tensor, int64_t outer, int64_t first,
                          int64_t count, dcd_error *error);
dcd_code take_rows(workload *work, op_call *call, int tensor, const int32_t *rows, int64_t count,
                   dcd_error *error);

/* Keeps `count` entries of an axis. */
void narrow(op_tensor *tensor, int axis, int64_t first, int64_t count);

/* For the GEMV and experts families: [E, M, K] weights in the layout's format, with their scales.
 * A call reads `read` of them. */
typedef struct matrix_tensors {
    int w, scale, alpha;
} matrix_tensors;
void add_matrices(workload *work, matrix_tensors to, dcd_layout matrices, int read, bool shared);

/* For the two GDN families: all tensors but the indices and the pools, and a request's part of
 * them. */
void add_gdn_tensors(workload *work, int key_heads, int value_heads);
dcd_code take_gdn_request(workload *work, int64_t request, op_call *call, dcd_error *error);

#endif
