/* rms_norm, a row at a time. */
#include "tests/reference/weights.h"

#include <stdlib.h>

void walk_rms_norm(walk *w) {
    const view x = view_of(w, NORM_X, 3), weight = view_of(w, NORM_WEIGHT, 1);
    const view residual = view_of(w, NORM_RESIDUAL, 3), out = view_of(w, NORM_OUT, 3);
    const int64_t width = x.shape[2];
    double *row = allocate(width, sizeof *row);
    for (int64_t r = 0; r < x.shape[0] * x.shape[1]; r++) {
        const int64_t i = r / x.shape[1], j = r % x.shape[1];
        ref_get_row(x.dtype, view_at(&x, i, j, 0), width, row);
        if (residual.dtype) {
            const char *old = view_at(&residual, i, j, 0);
            for (int64_t k = 0; k < width; k++)
                row[k] = ref_round(x.dtype, row[k] + ref_get(x.dtype, old, k));
            emit_exact(w, &residual, old, x.dtype, width, row);
        }
        normalise(row, width, &weight, w->call->options[NORM_EPS], w->call->options[NORM_OFFSET],
                  DCD_NO_DTYPE);
        emit(w, row_in(&out, view_at(&out, i, j, 0), width, row));
    }
    free(row);
}
