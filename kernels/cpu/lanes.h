/* Vectors of eight floats, for the files that compile dots_body.h. */
#ifndef DECODED_KERNELS_CPU_LANES_H
#define DECODED_KERNELS_CPU_LANES_H

#include "kernels/cpu/dots.h"

#include <stdbool.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")

typedef float lanes __attribute__((vector_size(32), aligned(4), may_alias));

typedef struct lane_pair {
    lanes low, high;
} lane_pair;

/* By code. Filled before best_dots returns. */
extern float e4m3_values[256];

#endif
