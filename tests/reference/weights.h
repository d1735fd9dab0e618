/* Rows of weights or activations in any format, and the norm, for the GEMVs and experts. */
#ifndef DECODED_TESTS_WEIGHTS_H
#define DECODED_TESTS_WEIGHTS_H

#include "tests/reference/walk.h"

typedef struct stack {
    view values, scales, alpha;
    dcd_dtype format;
    int64_t rows, k;
    bool blocked;
} stack;

/* `alpha` may be -1. Bytes are e2m1 if a row has fewer than `k`. */
stack stack_of(const walk *w, int values, int scales, int alpha, int64_t k, bool blocked);
/* A row times its scales and its alpha. */
void load_stack_row(const stack *s, int64_t matrix, int64_t row, double *values);

/* With a `rounding`, the product with the weight is taken in fp32 and rounded to that dtype. */
void normalise(double *row, int64_t count, const view *weight, double eps, double offset,
               dcd_dtype rounding);
double gated(double gate, double up);

#endif
