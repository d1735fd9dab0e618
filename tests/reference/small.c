/* quantize_fp8 and copy. Their results are exact: quotients are taken in fp32, as the
 * contract has it, and then rounded once. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>

float ref_largest(const double *values, int64_t count) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++) largest = fmax(largest, fabs(values[i]));
    return (float)largest;
}

void ref_quantize(double *values, int64_t count, float scale, dcd_dtype dtype) {
    const double most = dtype == DCD_F16 ? 65504 : INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const double quotient = (float)values[i] / scale;
        values[i] = ref_round(dtype, fabs(quotient) > most ? copysign(most, quotient) : quotient);
    }
}

float fp8_scale_of(const op_tensor *x) {
    const int64_t length = ref_row_length(x);
    double *values = allocate(length, sizeof *values);
    float largest = 1e-12F;
    for (int64_t row = 0; row < ref_row_count(x); row++) {
        ref_get_row(x->layout.dtype, ref_row_at(x, row), length, values);
        largest = fmaxf(largest, ref_largest(values, length));
    }
    free(values);
    return largest / 448;
}

typedef struct quantizer {
    const walk *w;
    float scale;
} quantizer;

static void quantize_row(const void *shared, int64_t row) {
    const quantizer *q = shared;
    const op_tensor *x = &q->w->call->tensors[QUANTIZE_X];
    const view out = view_of(q->w, QUANTIZE_OUT, 0);
    const int64_t length = ref_row_length(x);
    double *values = allocate(length, sizeof *values);
    ref_get_row(x->layout.dtype, ref_row_at(x, row), length, values);
    ref_quantize(values, length, q->scale, DCD_E4M3);
    emit_exact(q->w, &out, ref_row_at(&q->w->call->tensors[QUANTIZE_OUT], row), DCD_E4M3, length,
               values);
    free(values);
}

void walk_quantize_fp8(walk *w) {
    const op_tensor *x = &w->call->tensors[QUANTIZE_X];
    const int64_t elements = ref_row_count(x) * ref_row_length(x);
    if (elements == 0) return;
    const quantizer q = {w, fp8_scale_of(x)};
    const view scale = view_of(w, QUANTIZE_SCALE, 0);
    emit_exact(w, &scale, scale.data, DCD_F32, 1, &(double){q.scale});
    for_units(ref_row_count(x), 100.0 * (double)elements, quantize_row, &q);
}

typedef struct copier {
    const walk *w;
    view src, dst, src_rows, dst_rows;
    int32_t *writers; /* of each row of dst */
} copier;

static int64_t row_of_pair(const view *rows, int64_t pair) {
    return rows->dtype ? view_index(rows, pair, 0) : pair;
}

static bool pair_runs(const copier *c, int64_t pair) {
    const int64_t to = row_of_pair(&c->dst_rows, pair);
    return to >= 0 && to < c->dst.shape[0] && row_of_pair(&c->src_rows, pair) < c->src.shape[0];
}

/* Entry `index` of the first axis, as a tensor of its own. */
static op_tensor entry_of(const walk *w, const view *v, int64_t index) {
    op_tensor entry = w->call->tensors[v->tensor];
    entry.data = (char *)entry.data + index * v->stride[0];
    entry.layout.shape[0] = 1;
    return entry;
}

static void copy_pair(const void *shared, int64_t pair) {
    const copier *c = shared;
    if (!pair_runs(c, pair)) return;
    const int64_t from = row_of_pair(&c->src_rows, pair);
    const int64_t to = row_of_pair(&c->dst_rows, pair);
    const bool source_changes = c->src.data == c->dst.data && from >= 0 && from != to &&
                                from < c->dst.shape[0] && c->writers[from] > 0;
    const bool known = c->writers[to] == 1 && !source_changes;

    const op_tensor source = entry_of(c->w, &c->src, from < 0 ? 0 : from);
    const op_tensor target = entry_of(c->w, &c->dst, to);
    const int64_t bytes = ref_row_length(&target) * (int64_t)dcd_dtype_size(c->dst.dtype);
    double *values = allocate(bytes, sizeof *values);
    for (int64_t row = 0; row < ref_row_count(&target); row++) {
        if (from >= 0) ref_get_row(DCD_U8, ref_row_at(&source, row), bytes, values);
        emit_exact(c->w, &c->dst, ref_row_at(&target, row), DCD_U8, bytes, known ? values : NULL);
    }
    free(values);
}

void walk_copy(walk *w) {
    const op_tensor *dst = &w->call->tensors[COPY_DST];
    copier c = {
        .w = w,
        .src = view_of(w, COPY_SRC, dst->layout.ndim),
        .dst = view_of(w, COPY_DST, dst->layout.ndim),
        .src_rows = view_of(w, COPY_SRC_ROWS, 1),
        .dst_rows = view_of(w, COPY_DST_ROWS, 1),
    };
    const view *counted = c.dst_rows.dtype ? &c.dst_rows : c.src_rows.dtype ? &c.src_rows : &c.src;
    const int64_t pairs = counted->shape[0];
    c.writers = allocate(c.dst.shape[0], sizeof *c.writers);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t to = row_of_pair(&c.dst_rows, pair);
        if (to >= c.dst.shape[0]) blame(w, COPY_DST_ROWS);
        if (to >= 0 && row_of_pair(&c.src_rows, pair) >= c.src.shape[0]) blame(w, COPY_SRC_ROWS);
        if (pair_runs(&c, pair)) c.writers[to]++;
    }
    for_units(pairs, 20.0 * (double)dcd_layout_span(&dst->layout), copy_pair, &c);
    free(c.writers);
}
