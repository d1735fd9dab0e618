/* The rules for a stack of weight matrices and its scales, which the GEMVs and experts share. */
#ifndef DECODED_PROTO_OPS_WEIGHTS_H
#define DECODED_PROTO_OPS_WEIGHTS_H

#include "proto/ops/check.h"

/* As EXPECT, but a first axis that may have one entry may also be left out. */
#define EXPECT_STACK(index, dtypes, pattern, ...)                                                  \
    TRY(expect_stack(call, index, dtypes, pattern, DIMS(__VA_ARGS__), error))

dcd_code expect_stack(const op_call *call, int index, uint32_t dtypes, const char *pattern,
                      int ndim, const int64_t *dims, dcd_error *error);

typedef struct weight_stack {
    dcd_dtype format; /* e2m1, e4m3, bf16 or f16 */
    int64_t count, rows, k;
    bool blocked;
} weight_stack;

dcd_code expect_scales(const op_call *call, int index, const weight_stack *stack, dcd_error *error);
dcd_code expect_alpha(const op_call *call, int index, const weight_stack *stack, dcd_error *error);
/* The rows of weights that share a row of these scales: 1 or 128, or 0 if there are none. */
int32_t scale_rows_of(const op_call *call, int index, const weight_stack *stack);

/* How often work is counted for weights that meet so many tokens. */
double passes_over_weights(double tokens);

#endif
