/* nvfp4_gemv and gemv: each weight row is widened to float64 and multiplied with every token. */
#include "tests/reference/walk.h"

#include <stdlib.h>

enum { UNIT_ROWS = 32 };

typedef struct product {
    const walk *w;
    view weights, w_scale, x, x_scale, alpha, bias, expert_ids, out;
    int64_t m, n, k;
    bool blocked;
} product;

/* One matrix of the call. */
typedef struct matrix {
    const product *p;
    int64_t expert;
    double *tokens, *results; /* [N, K] and [N, M] */
} matrix;

int64_t ref_blocked_offset(int64_t row, int64_t group, int64_t k) {
    const int64_t tile = row / 128 * ((k + 63) / 64) + group / 4;
    return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
}

static void load_row(const product *p, const view *data, const view *scales, int64_t outer,
                     int64_t row, double *values) {
    ref_get_row(scales->dtype ? DCD_E2M1 : data->dtype, view_at(data, outer, row, 0), p->k, values);
    for (int64_t group = 0; scales->dtype && group < p->k / GEMV_GROUP; group++) {
        const char *place = p->blocked
                                ? view_at(scales, outer, ref_blocked_offset(row, group, p->k), 0)
                                : view_at(scales, outer, row, group);
        const double scale = ref_get(DCD_E4M3, place, 0);
        for (int i = 0; i < GEMV_GROUP; i++) values[group * GEMV_GROUP + i] *= scale;
    }
}

static void multiply_rows(const void *shared, int64_t unit) {
    const matrix *job = shared;
    const product *p = job->p;
    double *row = allocate(p->k, sizeof *row);
    for (int64_t m = unit * UNIT_ROWS; m < (unit + 1) * UNIT_ROWS && m < p->m; m++) {
        load_row(p, &p->weights, &p->w_scale, job->expert, m, row);
        const double alpha = p->alpha.dtype ? view_get(&p->alpha, job->expert, m) : 1;
        const double bias = p->bias.dtype ? view_get(&p->bias, job->expert, m) : 0;
        for (int64_t n = 0; n < p->n; n++)
            job->results[n * p->m + m] = alpha * dot(row, job->tokens + n * p->k, p->k) + bias;
    }
    free(row);
}

static int64_t expert_of(const product *p, int64_t l) {
    return p->expert_ids.dtype ? view_index(&p->expert_ids, l, 0) : l;
}

static void multiply(const void *shared, int64_t l) {
    const product *p = shared;
    const matrix job = {p, expert_of(p, l), allocate(p->n * p->k, sizeof(double)),
                        allocate(p->n * p->m, sizeof(double))};
    if (job.expert >= 0 && job.expert < p->weights.shape[0]) {
        for (int64_t n = 0; n < p->n; n++)
            load_row(p, &p->x, &p->x_scale, l, n, job.tokens + n * p->k);
        const double cost = (double)p->m * (double)p->k * (double)(p->n + 4);
        for_units((p->m + UNIT_ROWS - 1) / UNIT_ROWS, cost, multiply_rows, &job);
    }
    for (int64_t n = 0; n < p->n; n++)
        emit(p->w, row_in(&p->out, view_at(&p->out, l, n, 0), p->m, job.results + n * p->m));
    free(job.tokens);
    free(job.results);
}

void walk_gemv(walk *w) {
    const bool packed = w->call->op == OP_NVFP4_GEMV;
    product p = {
        .w = w,
        .weights = view_of(w, GEMV_W, 3),
        .x = view_of(w, GEMV_X, 3),
        .alpha = view_of(w, GEMV_ALPHA, 2),
        .bias = view_of(w, GEMV_BIAS, 2),
        .expert_ids = view_of(w, GEMV_EXPERT_IDS, 1),
        .out = view_of(w, GEMV_OUT, 3),
        .blocked = packed && w->call->options[GEMV_SCALE_LAYOUT] != 0,
    };
    if (packed) {
        p.w_scale = view_of(w, GEMV_W_SCALE, p.blocked ? 2 : 3);
        p.x_scale = view_of(w, GEMV_X_SCALE, p.blocked ? 2 : 3);
    }
    p.m = p.weights.shape[1];
    p.n = p.x.shape[1];
    p.k = p.weights.shape[2] * (packed ? 2 : 1);
    for (int64_t l = 0; l < p.out.shape[0]; l++)
        if (expert_of(&p, l) >= p.weights.shape[0]) blame(w, GEMV_EXPERT_IDS);
    for_units(p.out.shape[0], 0, multiply, &p); /* the threads share each matrix */
}
