/* experts. Each expert is widened a row at a time, and meets all the picks that name it. */
#include "tests/reference/weights.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct mixture {
    stack up, down;
    view ids, weights;
    int64_t tokens, picks, hidden, width;
    double *x, *totals;    /* [T, D] */
    pthread_mutex_t *lock; /* of the totals */
} mixture;

static int64_t id_of(const mixture *m, int64_t pair) {
    return m->ids.dtype ? view_index(&m->ids, pair / m->picks, pair % m->picks) : pair % m->picks;
}

static void add_expert(const void *shared, int64_t expert) {
    const mixture *m = shared;
    int64_t *pairs = allocate(m->tokens * m->picks, sizeof *pairs), count = 0;
    for (int64_t pair = 0; pair < m->tokens * m->picks; pair++)
        if (id_of(m, pair) == expert) pairs[count++] = pair;
    double *gate = allocate(m->hidden, sizeof *gate),
           *row = allocate(m->hidden + m->width, sizeof *row);
    double *inner = allocate(count * m->width, sizeof *inner),
           *outer = allocate(count * m->hidden, sizeof *outer);
    for (int64_t f = 0; count > 0 && f < m->width; f++) {
        load_stack_row(&m->up, expert, f, gate);
        load_stack_row(&m->up, expert, m->width + f, row);
        for (int64_t i = 0; i < count; i++) {
            const double *x = m->x + pairs[i] / m->picks * m->hidden;
            inner[i * m->width + f] = gated(dot(gate, x, m->hidden), dot(row, x, m->hidden));
        }
    }
    for (int64_t d = 0; count > 0 && d < m->hidden; d++) {
        load_stack_row(&m->down, expert, d, row);
        for (int64_t i = 0; i < count; i++)
            outer[i * m->hidden + d] = dot(row, inner + i * m->width, m->width);
    }
    pthread_mutex_lock(m->lock);
    for (int64_t i = 0; i < count; i++) {
        const int64_t token = pairs[i] / m->picks;
        const double weight =
            m->weights.dtype ? view_get(&m->weights, token, pairs[i] % m->picks) : 1;
        for (int64_t d = 0; d < m->hidden; d++)
            m->totals[token * m->hidden + d] += weight * outer[i * m->hidden + d];
    }
    pthread_mutex_unlock(m->lock);
    free(pairs), free(gate), free(row), free(inner), free(outer);
}

void walk_experts(walk *w) {
    const view x = view_of(w, EXPERTS_X, 2), norm = view_of(w, EXPERTS_NORM_WEIGHT, 1);
    const view residual = view_of(w, EXPERTS_RESIDUAL, 2), out = view_of(w, EXPERTS_OUT, 2);
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    mixture m = {.ids = view_of(w, EXPERTS_IDS, 2),
                 .weights = view_of(w, EXPERTS_WEIGHTS, 2),
                 .tokens = x.shape[0],
                 .hidden = x.shape[1],
                 .lock = &lock};
    m.up = stack_of(w, EXPERTS_W_UP, EXPERTS_W_UP_SCALE, EXPERTS_UP_ALPHA, m.hidden, false);
    m.width = m.up.rows / 2;
    m.down = stack_of(w, EXPERTS_W_DOWN, EXPERTS_W_DOWN_SCALE, EXPERTS_DOWN_ALPHA, m.width, false);
    const int64_t experts = m.up.values.shape[0];
    m.picks = m.ids.dtype ? m.ids.shape[1] : experts;
    m.x = allocate(m.tokens * m.hidden, sizeof *m.x);
    m.totals = allocate(m.tokens * m.hidden, sizeof *m.totals);
    for (int64_t t = 0; t < m.tokens; t++) {
        ref_get_row(x.dtype, view_at(&x, t, 0, 0), m.hidden, m.x + t * m.hidden);
        if (norm.dtype)
            normalise(m.x + t * m.hidden, m.hidden, &norm, w->call->options[EXPERTS_NORM_EPS],
                      w->call->options[EXPERTS_NORM_OFFSET], x.dtype);
        if (residual.dtype)
            ref_get_row(residual.dtype, view_at(&residual, t, 0, 0), m.hidden,
                        m.totals + t * m.hidden);
    }
    for (int64_t pair = 0; pair < m.tokens * m.picks; pair++)
        if (id_of(&m, pair) >= experts) blame(w, EXPERTS_IDS);
    for_units(experts, 12.0 * (double)(m.tokens * m.picks * m.hidden * m.width), add_expert, &m);
    for (int64_t t = 0; t < m.tokens; t++) {
        ref_row row = row_in(&out, view_at(&out, t, 0, 0), m.hidden, m.totals + t * m.hidden);
        row.limit = 1e-2; /* a kernel may round the SwiGLU rows to bf16 */
        emit(w, row);
    }
    free(m.x);
    free(m.totals);
}
