/* Every op in float64, written from the contract alone: it shares no code with any kernel.
 *
 * The reference reads an op_call that op_check accepts and whose tensors are in host memory. It
 * hands each row that the call must write to a sink, so comparing, storing and finding the bytes
 * that must not change are all the same walk. */
#ifndef DECODED_TESTS_REFERENCE_H
#define DECODED_TESTS_REFERENCE_H

#include "proto/ops/ops.h"

/* `count` values that the call must leave `offset` bytes into one of its tensors. */
typedef struct ref_row {
    int tensor;
    int64_t offset, count;
    dcd_dtype dtype;
    const double *values; /* NULL where the contract leaves them unspecified */
    double limit;         /* of the relative L2 error; 0 asks for exactly these values */
    bool absolute;        /* the limit is on each difference instead */
} ref_row;

/* Called from several threads at once. Rows with values never overlap. */
typedef void ref_sink(void *context, const ref_row *row);

/* Bit i: tensor i holds a value that must be reported as bad_index. */
typedef uint32_t ref_faults;

/* Computes every row of the call's results. */
ref_faults ref_run(const op_call *call, ref_sink *sink, void *context);

/* Writes the results, rounded to each tensor's dtype, into the tensors of `after`, which have the
 * layouts of `before`. A GDN state may be f64 here. */
ref_faults ref_store(const op_call *before, const op_call *after);

typedef struct ref_verdict {
    ref_faults faults;
    int64_t rows, wrong_rows;
    double worst[OP_MAX_TENSORS]; /* each tensor's largest row error */
    char detail[400];             /* the first wrong row: where, and what it got and wanted */
} ref_verdict;

/* Whether the results in `after` are within the contract's limits for the inputs in `before`. Only
 * the written tensors of `after` are read, so one call may serve as both unless the op works in
 * place. `also`, if not NULL, sees each row too. */
bool ref_compare(const op_call *before, const op_call *after, ref_sink *also, void *context,
                 ref_verdict *verdict);

/* "[2, 5, 17]": the element that lies `offset` bytes into a tensor. False if none does. */
bool ref_coordinates(const dcd_layout *layout, int64_t offset, char *text, size_t size);

/* Where the blocked layout keeps the scale of group `group` of row `row`. */
int64_t ref_blocked_offset(int64_t row, int64_t group, int64_t k);

#endif
