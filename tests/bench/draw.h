/* Rows that nobody has tuned for: shapes drawn over each op's contract. */
#ifndef DECODED_BENCH_DRAW_H
#define DECODED_BENCH_DRAW_H

#include "tests/bench/rows.h"

typedef struct drawn_row {
    bench_row row; /* its name points into this struct */
    char name[64];
} drawn_row;

/* The same seed and number give the same row. */
void draw_row(uint32_t seed, uint32_t number, drawn_row *drawn);

#endif
