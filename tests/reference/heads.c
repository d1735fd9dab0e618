/* rope, and the helpers of heads.h. A pair is a complex number. */
#include "tests/reference/heads.h"

#include <complex.h>
#include <math.h>
#include <stdlib.h>

void norm_values(const walk *w, int weight, double offset, double eps, double *values) {
    const view weights = view_of(w, weight, 1);
    if (!weights.dtype) return;
    const int64_t count = weights.shape[0];
    const double rms = sqrt(dot(values, values, count) / (double)count + eps);
    for (int64_t i = 0; i < count; i++) values[i] *= (offset + view_get(&weights, i, 0)) / rms;
}

void turn_values(const walk *w, int positions, int interleaved, int64_t token, double *values) {
    const view places = view_of(w, positions, 1), frequencies = view_of(w, positions + 1, 1);
    const double *options = w->call->options + interleaved;
    const int64_t pairs = frequencies.shape[0];
    for (int64_t i = 0; i < pairs; i++) {
        double *real = &values[options[0] != 0 ? 2 * i : i];
        double *imaginary = &values[options[0] != 0 ? 2 * i + 1 : pairs + i];
        const double angle = (double)view_index(&places, token, 0) * view_get(&frequencies, i, 0);
        const double complex turned = (*real + *imaginary * I) * cexp(angle * I) * options[1];
        *real = creal(turned);
        *imaginary = cimag(turned);
    }
}

int32_t *count_writers(walk *w, const view *slots, const view *cache) {
    const int64_t capacity = cache->shape[0] * cache->shape[1];
    int32_t *writers = allocate(capacity, sizeof *writers);
    for (int64_t token = 0; token < slots->shape[0]; token++) {
        const int64_t slot = view_index(slots, token, 0);
        if (slot >= capacity) blame(w, slots->tensor);
        if (slot >= 0 && slot < capacity) writers[slot]++;
    }
    return writers;
}

void walk_rope(walk *w) {
    const view x = view_of(w, ROPE_X, 3);
    const int64_t count = 2 * view_of(w, ROPE_FREQUENCIES, 1).shape[0];
    double *values = allocate(count, sizeof *values);
    for (int64_t token = 0; token < x.shape[0]; token++)
        for (int64_t head = 0; head < x.shape[1]; head++) {
            const char *row = view_at(&x, token, head, 0);
            ref_get_row(x.dtype, row, count, values);
            turn_values(w, ROPE_POSITIONS, ROPE_INTERLEAVED, token, values);
            emit(w, row_in(&x, row, count, values));
        }
    free(values);
}
