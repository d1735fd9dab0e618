#include "kernels/cpu/tile.h"

#include "kernels/cpu/dots.h"

/* Blocked scales lie in tiles of 128 rows by 4 groups, with rows that are 32 apart side by side. */
enum { QUAD = 4, QUAD_VALUES = QUAD * GEMV_GROUP, BLOCKED_TILE_BYTES = 512 };

operand entry_of(const operand *tensor, int64_t index) {
    if (!present(tensor)) return *tensor;
    return (operand){
        address(tensor, index, 0), {tensor->stride[1], tensor->stride[2]}, tensor->dtype};
}

static row_format format_of(const matrix *m) {
    return (row_format){m->dtype, m->blocked ? BLOCKED_TILE_BYTES : QUAD, m->values.stride[0]};
}

static packed_row row_of(const matrix *m, int64_t k, int64_t row, int64_t first) {
    const char *values = address(&m->values, row, 0);
    if (m->dtype == DCD_E2M1 && m->blocked) {
        const int64_t at = row / 128 * divide_up(k, QUAD_VALUES) + first / QUAD_VALUES;
        return (packed_row){values + first / 2, m->scales.data + at * BLOCKED_TILE_BYTES +
                                                    row % 32 * 16 + row % 128 / 32 * QUAD};
    }
    if (m->dtype == DCD_E2M1)
        return (packed_row){values + first / 2, address(&m->scales, row, 0) + first / GEMV_GROUP};
    if (m->dtype != DCD_E4M3)
        return (packed_row){values + first * (m->dtype == DCD_F32 ? 4 : 2), NULL};
    if (!present(&m->scales)) return (packed_row){values + first, NULL};
    return (packed_row){values + first,
                        address(&m->scales, row / m->scale_rows, first / GEMV_BLOCK)};
}

/* With a norm, it multiplies by the norm's weight, rounds, and adds to each token's sum of squares.
 */
static void widen_tokens(const product *p, const tile *out, int64_t first, int count, float *tokens,
                         float *squares) {
    const row_format format = format_of(&p->x);
    const bool normed = present(&p->norm_weight);
    float weight[DOT_CHUNK];
    uint16_t rounded[DOT_CHUNK];
    if (normed) load_row(weight, address(&p->norm_weight, first, 0), p->norm_weight.dtype, count);
    for (int t = 0; t < out->tokens; t++, tokens += count) {
        best_dots()->widen(tokens, &format, row_of(&p->x, p->k, out->x_rows[t], first), count);
        if (!normed) continue;
        squares[t] += row_dot(tokens, tokens, count);
        scale_row(tokens, weight, p->norm_offset, 1, count);
        store_row((char *)rounded, tokens, format.dtype, count);
        load_row(tokens, (const char *)rounded, format.dtype, count);
    }
}

/* Rows that are multiplied together come from different quarters of the tile, so that memory is
 * read as four long runs. Their sums lie side by side until `finish`. Rows past the tile's end
 * repeat its last, into sums that nobody reads. */
static void add_chunk(const product *p, const tile *out, int64_t first_row, int64_t first,
                      int count, const float *tokens, float sums[][TILE_ROWS]) {
    const dot_functions *dots = best_dots();
    const row_format format = format_of(&p->w);
    const int quarter = (int)divide_up(out->rows, DOT_ROWS);
    for (int i = 0; i < quarter; i++) {
        packed_row rows[DOT_ROWS];
        for (int r = 0; r < DOT_ROWS; r++)
            rows[r] = row_of(&p->w, p->k, first_row + MIN(r * quarter + i, out->rows - 1), first);
        dots->multiply(&sums[0][(ptrdiff_t)DOT_ROWS * i], TILE_ROWS, &format, rows, tokens,
                       out->tokens, count);
    }
}

static void load_terms(float *values, const operand *terms, int64_t first_row, int rows,
                       float otherwise) {
    if (present(terms) && terms->stride[0] != 0) {
        load_row(values, address(terms, first_row, 0), terms->dtype, rows);
        return;
    }
    const float value = present(terms) ? load_value(terms->data, terms->dtype) : otherwise;
    for (int i = 0; i < rows; i++) values[i] = value;
}

static void finish(const product *p, const tile *out, int64_t first_row, const float *squares,
                   float sums[][TILE_ROWS]) {
    const int quarter = (int)divide_up(out->rows, DOT_ROWS);
    float alpha[TILE_ROWS], bias[TILE_ROWS], ordered[TILE_ROWS] = {0};
    load_terms(alpha, &p->alpha, first_row, out->rows, 1);
    load_terms(bias, &p->bias, first_row, out->rows, 0);
    for (int t = 0; t < out->tokens; t++) {
        const float norm =
            present(&p->norm_weight) ? 1 / sqrtf(squares[t] / (float)p->k + p->norm_eps) : 1;
        for (int r = 0; r < DOT_ROWS; r++)
            for (int i = 0; i < quarter; i++) ordered[r * quarter + i] = sums[t][DOT_ROWS * i + r];
        for (int i = 0; i < out->rows; i++) sums[t][i] = alpha[i] * (norm * ordered[i]) + bias[i];
    }
}

void multiply_tile(const product *p, tile *out) {
    _Alignas(64) float tokens[TILE_TOKENS * DOT_CHUNK];
    float squares[TILE_TOKENS] = {0}, up[TILE_TOKENS][TILE_ROWS];
    const int64_t first_up = (int64_t)out->first_row + p->up_rows;
    memset(out->sums, 0, out->tokens * sizeof *up);
    memset(up, 0, out->tokens * sizeof *up);
    for (int64_t first = 0; first < p->k; first += DOT_CHUNK) {
        const int count = (int)MIN(DOT_CHUNK, p->k - first);
        widen_tokens(p, out, first, count, tokens, squares);
        add_chunk(p, out, out->first_row, first, count, tokens, out->sums);
        if (p->up_rows) add_chunk(p, out, first_up, first, count, tokens, up);
    }
    finish(p, out, out->first_row, squares, out->sums);
    if (!p->up_rows) return;
    finish(p, out, first_up, squares, up);
    for (int t = 0; t < out->tokens; t++)
        for (int i = 0; i < out->rows; i++) out->sums[t][i] = silu(out->sums[t][i]) * up[t][i];
}
