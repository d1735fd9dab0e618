#include "tests/reference/weights.h"

#include <math.h>

int64_t ref_blocked_offset(int64_t row, int64_t group, int64_t k) {
    const int64_t tile = row / 128 * ((k + 63) / 64) + group / 4;
    return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
}

stack stack_of(const walk *w, int values, int scales, int alpha, int64_t k, bool blocked) {
    stack s = {.values = view_of(w, values, 3),
               .scales = view_of(w, scales, blocked ? 2 : 3),
               .k = k,
               .blocked = blocked};
    if (alpha >= 0) s.alpha = view_of(w, alpha, 2);
    s.rows = s.values.shape[1];
    s.format = s.values.dtype;
    if (s.format == DCD_U8) s.format = s.values.shape[2] < k ? DCD_E2M1 : DCD_E4M3;
    return s;
}

static double scale_of(const stack *s, int64_t matrix, int64_t row, int64_t group) {
    if (!s->scales.dtype) return 1;
    if (s->format == DCD_E4M3) {
        const int64_t block = s->scales.shape[1] == s->rows ? row : row / 128;
        return ref_get(DCD_F32, view_at(&s->scales, matrix, block, group * 16 / 128), 0);
    }
    const char *place = s->blocked
                            ? view_at(&s->scales, matrix, ref_blocked_offset(row, group, s->k), 0)
                            : view_at(&s->scales, matrix, row, group);
    return ref_get(DCD_E4M3, place, 0);
}

void load_stack_row(const stack *s, int64_t matrix, int64_t row, double *values) {
    const double alpha = s->alpha.dtype ? view_get(&s->alpha, matrix, row) : 1;
    ref_get_row(s->format, view_at(&s->values, matrix, row, 0), s->k, values);
    for (int64_t group = 0; group < s->k / 16; group++) {
        const double scale = alpha * scale_of(s, matrix, row, group);
        for (int i = 0; i < 16; i++) values[group * 16 + i] *= scale;
    }
}

void normalise(double *row, int64_t count, const view *weight, double eps, double offset,
               dcd_dtype rounding) {
    const double rms = sqrt(dot(row, row, count) / (double)count + eps);
    for (int64_t i = 0; i < count; i++) {
        const double factor = offset + view_get(weight, i, 0);
        row[i] =
            (rounding ? ref_round(rounding, (float)row[i] * (float)factor) : row[i] * factor) / rms;
    }
}

double gated(double gate, double up) { return gate / (1 + exp(-gate)) * up; }
