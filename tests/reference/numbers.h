/* The number formats by their definitions (sign, exponent, fraction), and seeded random tensors. */
#ifndef DECODED_TESTS_NUMBERS_H
#define DECODED_TESTS_NUMBERS_H

#include "proto/ops/ops.h"

/* `index` counts values, so for e2m1 it counts nibbles. Storing rounds to nearest even; e4m3 and
 * e2m1 saturate, and the wider formats overflow to infinity. */
double ref_get(dcd_dtype dtype, const void *data, int64_t index);
void ref_set(dcd_dtype dtype, void *data, int64_t index, double value);
void ref_get_row(dcd_dtype dtype, const void *data, int64_t count, double *values);
double ref_round(dcd_dtype dtype, double value);

/* The rows (runs along the last axis) of a tensor in host memory, in row-major order. */
int64_t ref_row_count(const op_tensor *tensor);
int64_t ref_row_length(const op_tensor *tensor);
char *ref_row_at(const op_tensor *tensor, int64_t row);

/* Any state is a valid seed. */
typedef struct ref_random {
    uint64_t state;
} ref_random;

uint64_t ref_bits(ref_random *random);
int64_t ref_between(ref_random *random, int64_t least, int64_t most); /* both included */
double ref_uniform(ref_random *random, double least, double most);
double ref_normal(ref_random *random);

/* These write a tensor's elements and leave the gaps between them alone. */
void ref_fill_normal(ref_random *random, const op_tensor *tensor, double deviation);
void ref_fill_uniform(ref_random *random, const op_tensor *tensor, double least, double most);
/* Bytes from `least` to `most`: 0 to 255 is every e2m1 pair, 0 to 126 every e4m3 scale. */
void ref_fill_bytes(ref_random *random, const op_tensor *tensor, int least, int most);

#endif
