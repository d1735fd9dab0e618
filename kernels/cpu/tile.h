/* A tile of a product of weights and tokens, as the GEMVs and experts need it.
 *
 * It walks K in chunks. The chunk of every token is widened once, and each row's chunk is read once
 * and multiplied with them all. A token's sum never meets another's, so its bits do not depend on
 * its company. */
#ifndef DECODED_KERNELS_CPU_TILE_H
#define DECODED_KERNELS_CPU_TILE_H

#include "kernels/cpu/kernel.h"

enum { TILE_ROWS = 64, TILE_TOKENS = 36 };

/* Rows of values, with their scales if the format has any. */
typedef struct matrix {
    operand values, scales; /* [rows, ...]; blocked scales are only an address */
    dcd_dtype dtype;
    int32_t scale_rows; /* rows that share a row of scales */
    bool blocked;
} matrix;

typedef struct product {
    matrix w, x;
    int32_t k;
    operand alpha, bias; /* [rows of w]; optional */
    operand norm_weight; /* optional */
    float norm_eps, norm_offset;
    int32_t up_rows; /* for SwiGLU, from a gate's row to its up row; else 0 */
} product;

typedef struct tile {
    int32_t first_row, rows, tokens;
    int32_t x_rows[TILE_TOKENS];
    float sums[TILE_TOKENS][TILE_ROWS];
} tile;

/* tensor[index], which has one axis less. */
operand entry_of(const operand *tensor, int64_t index);

/* Sets the tile's sums. */
void multiply_tile(const product *p, tile *out);

#endif
