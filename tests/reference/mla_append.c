/* mla_append. Without a norm or a turn its results are exact: quotients are taken in fp32, as the
 * contract has it, and then rounded once. */
#include "tests/reference/heads.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct appender {
    const walk *w;
    view rows, slots, kv, kv_scale;
    int64_t row_length;
    int32_t *writers; /* of each cache row */
    double limit;     /* for the few values that fp32 rounds the other way */
} appender;

static void emit_part(const appender *a, const view *v, const char *place, dcd_dtype dtype,
                      int64_t count, const double *values) {
    emit(a->w, (ref_row){v->tensor, place - v->data, count, dtype, values, a->limit, false});
}

static double mxfp4_scale(const double *values) {
    for (int i = 0; i < 32; i++)
        if (isnan(values[i])) return NAN;
    const float largest = ref_largest(values, 32);
    uint32_t bits;
    memcpy(&bits, &largest, sizeof bits);
    const int exponent = (int)((bits + 0x200000) >> 23) - 127 - 2;
    return ldexp(1, exponent < -127 ? -127 : exponent);
}

static void append_mxfp4(const appender *a, const char *row, const char *scale_row, double *values,
                         bool known) {
    for (int64_t block = 0; block < MLA_MXFP4_SCALES; block++) {
        double *part = values + block * 32;
        const double scale = mxfp4_scale(part);
        ref_quantize(part, 32, (float)scale, DCD_E2M1);
        emit_part(a, &a->kv, row + block * 16, DCD_E2M1, 32, known && !isnan(scale) ? part : NULL);
        emit_part(a, &a->kv_scale, scale_row + block, DCD_E8M0, 1, known ? &scale : NULL);
    }
}

static void append_fp8_ds(const appender *a, const char *row, double *values, bool known) {
    double scales[4];
    for (int64_t tile = 0; tile < 4; tile++) {
        const float least = fmaxf(ref_largest(values + tile * 128, 128) / 448, 1e-4F);
        scales[tile] = exp2(ceil(log2((double)least)));
        ref_quantize(values + tile * 128, 128, (float)scales[tile], DCD_E4M3);
    }
    ref_quantize(values + MLA_VALUE, MLA_KEY - MLA_VALUE, 1, DCD_BF16);
    emit_part(a, &a->kv, row, DCD_E4M3, MLA_VALUE, known ? values : NULL);
    emit_part(a, &a->kv, row + MLA_VALUE, DCD_F32, 4, known ? scales : NULL);
    emit_part(a, &a->kv, row + MLA_VALUE + 16, DCD_BF16, MLA_KEY - MLA_VALUE,
              known ? values + MLA_VALUE : NULL);
}

static void turn_queries(const walk *w, int64_t token) {
    const view q = view_of(w, APPEND_Q_ROPE, 3), out = view_of(w, APPEND_Q_OUT, 3);
    for (int64_t head = 0; head < q.shape[1]; head++) {
        double values[MLA_ROPE];
        ref_get_row(q.dtype, view_at(&q, token, head, 0), MLA_ROPE, values);
        turn_values(w, APPEND_POSITIONS, APPEND_INTERLEAVED, token, values);
        emit(w, row_in(&out, view_at(&out, token, head, 0), MLA_ROPE, values));
    }
}

static void append_row(const void *shared, int64_t token) {
    const appender *a = shared;
    turn_queries(a->w, token);
    const int64_t slot = view_index(&a->slots, token, 0);
    if (slot < 0 || slot >= a->kv.shape[0] * a->kv.shape[1]) return;
    const int64_t page = slot / a->kv.shape[1];
    const int64_t offset = slot % a->kv.shape[1];
    const char *row = view_at(&a->kv, page, offset, 0);
    const bool known = a->writers[slot] == 1;
    double values[MLA_KEY];
    ref_get_row(a->rows.dtype, view_at(&a->rows, token, 0, 0), MLA_KEY, values);
    norm_values(a->w, APPEND_NORM_WEIGHT, 0, a->w->call->options[APPEND_NORM_EPS], values);
    turn_values(a->w, APPEND_POSITIONS, APPEND_INTERLEAVED, token, values + MLA_VALUE);
    for (int i = 0; i < MLA_KEY; i++) values[i] = ref_round(a->rows.dtype, values[i]);

    if (a->row_length == MLA_MXFP4_BYTES) {
        append_mxfp4(a, row, view_at(&a->kv_scale, page, offset, 0), values, known);
    } else if (a->row_length == MLA_FP8_DS_BYTES) {
        append_fp8_ds(a, row, values, known);
    } else {
        const dcd_dtype dtype = a->kv_scale.dtype ? DCD_E4M3 : a->kv.dtype;
        ref_quantize(values, MLA_KEY, a->kv_scale.dtype ? (float)view_get(&a->kv_scale, 0, 0) : 1,
                     dtype);
        emit_part(a, &a->kv, row, dtype, MLA_KEY, known ? values : NULL);
    }
}

void walk_mla_append(walk *w) {
    const op_tensor *tensors = w->call->tensors;
    appender a = {
        .w = w,
        .rows = view_of(w, APPEND_ROWS, 2),
        .slots = view_of(w, APPEND_SLOTS, 1),
        .kv = view_of(w, APPEND_KV, tensors[APPEND_KV].layout.ndim),
        .kv_scale = view_of(w, APPEND_KV_SCALE, tensors[APPEND_KV_SCALE].layout.ndim),
        .row_length = ref_row_length(&tensors[APPEND_KV]),
    };
    const int64_t tokens = a.rows.shape[0];
    if (tensors[APPEND_NORM_WEIGHT].layout.dtype || tensors[APPEND_POSITIONS].layout.dtype)
        a.limit = 5e-3;
    a.writers = count_writers(w, &a.slots, &a.kv);
    for_units(tokens, 100.0 * MLA_KEY * (double)tokens, append_row, &a);
    free(a.writers);
}
