/* Weights in every format, and the GEMV calls that the cases make of them. */
#ifndef DECODED_TESTS_GEMV_PROBLEM_H
#define DECODED_TESTS_GEMV_PROBLEM_H

#include "tests/conformance/trial.h"

typedef struct gemv_kind {
    const char *name;
    dcd_dtype w, x;
    int scale_rows; /* of e4m3 weights: 1, 128, or 0 for no scales */
} gemv_kind;

/* Ends with an empty entry. */
extern const gemv_kind GEMV_KINDS[];

enum { WITH_NORM = 1, WITH_SWIGLU = 2, WITH_RESIDUAL = 4, EVERY_FORM = 7 };

typedef struct gemv_problem {
    int m, k, n;   /* with swiglu, w has 2 m rows */
    int experts;   /* default 1 */
    int routed;    /* L, if there are expert_ids */
    dcd_dtype out; /* default: the op's */
    bool blocked, shared_x;
    int form;
} gemv_problem;

op_tensor new_matrices(trial *t, dcd_dtype dtype, int count, int rows, int k);
/* None for 16 bits. The padding of blocked scales stays NaN. */
op_tensor new_scales(trial *t, dcd_dtype dtype, int scale_rows, bool blocked, dims stack);
uint8_t *scale_at(op_tensor scales, int64_t matrix, int64_t row, int64_t group, int64_t k);
/* Of such values, with their scales. */
double deviation_of(dcd_dtype dtype);
/* Far from both 0 and 1, and aligned whatever the packing. */
op_tensor new_norm_weight(trial *t, int k);

/* What brings a typical sum to about 8: clear of both ends of f16's range. */
double usual_alpha(const gemv_kind *kind, int k);
op_call build_gemv(trial *t, const gemv_kind *kind, gemv_problem p);
void check_gemv(trial *t, const gemv_kind *kind, gemv_problem p);

#endif
