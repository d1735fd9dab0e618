/* embed and swiglu, a row at a time. */
#include "tests/reference/weights.h"

#include <stdlib.h>

void walk_embed(walk *w) {
    const view table = view_of(w, EMBED_TABLE, 2), ids = view_of(w, EMBED_IDS, 1),
               out = view_of(w, EMBED_OUT, 2);
    double *row = allocate(out.shape[1], sizeof *row);
    for (int64_t t = 0; t < out.shape[0]; t++) {
        const int64_t id = view_index(&ids, t, 0);
        if (id >= table.shape[0]) blame(w, EMBED_IDS);
        for (int64_t i = 0; i < out.shape[1]; i++)
            row[i] =
                id >= 0 && id < table.shape[0] ? ref_round(DCD_BF16, view_get(&table, id, i)) : 0;
        emit_exact(w, &out, view_at(&out, t, 0, 0), DCD_BF16, out.shape[1], row);
    }
    free(row);
}

void walk_swiglu(walk *w) {
    const view gate = view_of(w, SWIGLU_GATE, 2), up = view_of(w, SWIGLU_UP, 2),
               out = view_of(w, SWIGLU_OUT, 2);
    double *row = allocate(out.shape[1], sizeof *row);
    for (int64_t t = 0; t < out.shape[0]; t++) {
        for (int64_t i = 0; i < out.shape[1]; i++)
            row[i] = gated(view_get(&gate, t, i), view_get(&up, t, i));
        emit(w, row_in(&out, view_at(&out, t, 0, 0), out.shape[1], row));
    }
    free(row);
}
