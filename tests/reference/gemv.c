/* The GEMVs: each weight row is widened to float64 and multiplied with every token. */
#include "tests/reference/weights.h"

#include <math.h>
#include <stdlib.h>

enum { UNIT_ROWS = 32 };

typedef struct product {
    const walk *w;
    stack weights, x;
    view bias, expert_ids, norm_weight, residual, out;
    int64_t m, n, k;
} product;

/* One matrix of the call. */
typedef struct matrix {
    const product *p;
    int64_t expert;
    double *tokens, *results; /* [N, K] and [N, M] */
} matrix;

static void multiply_rows(const void *shared, int64_t unit) {
    const matrix *job = shared;
    const product *p = job->p;
    double *row = allocate(p->k, sizeof *row);
    for (int64_t m = unit * UNIT_ROWS; m < (unit + 1) * UNIT_ROWS && m < p->m; m++) {
        load_stack_row(&p->weights, job->expert, m, row);
        const double bias = p->bias.dtype ? view_get(&p->bias, job->expert, m) : 0;
        for (int64_t n = 0; n < p->n; n++)
            job->results[n * p->m + m] = dot(row, job->tokens + n * p->k, p->k) + bias;
    }
    free(row);
}

static int64_t expert_of(const product *p, int64_t l) {
    return p->expert_ids.dtype ? view_index(&p->expert_ids, l, 0) : l;
}

static void emit_token(const product *p, int64_t l, int64_t n, double *sums) {
    const int64_t width = p->out.shape[2];
    for (int64_t i = 0; i < width; i++) {
        if (p->w->call->options[GEMV_ACTIVATION] == GEMV_SWIGLU)
            sums[i] = gated(sums[i], sums[width + i]);
        if (p->residual.dtype)
            sums[i] += ref_get(p->residual.dtype, view_at(&p->residual, l, n, 0), i);
    }
    ref_row row = row_in(&p->out, view_at(&p->out, l, n, 0), width, sums);
    /* A fused multiply-add can round an odd value of x the other way. */
    if (p->norm_weight.dtype) row.limit = fmax(row.limit, 2e-3);
    emit(p->w, row);
}

static void multiply(const product *p, int64_t l) {
    const double *options = p->w->call->options;
    const matrix job = {p, expert_of(p, l), allocate(p->n * p->k, sizeof(double)),
                        allocate(p->n * p->m, sizeof(double))};
    if (job.expert >= 0 && job.expert < p->weights.values.shape[0]) {
        for (int64_t n = 0; n < p->n; n++) {
            double *token = job.tokens + n * p->k;
            load_stack_row(&p->x, l, n, token);
            if (p->norm_weight.dtype)
                normalise(token, p->k, &p->norm_weight, options[GEMV_NORM_EPS],
                          options[GEMV_NORM_OFFSET], p->x.format);
        }
        const double cost = (double)p->m * (double)p->k * (double)(p->n + 4);
        for_units((p->m + UNIT_ROWS - 1) / UNIT_ROWS, cost, multiply_rows, &job);
    }
    for (int64_t n = 0; n < p->n; n++) emit_token(p, l, n, job.results + n * p->m);
    free(job.tokens);
    free(job.results);
}

void walk_gemv(walk *w) {
    const bool packed = w->call->op == OP_NVFP4_GEMV;
    const bool blocked = packed && w->call->options[GEMV_SCALE_LAYOUT] != 0;
    const int64_t k = view_of(w, GEMV_W, 3).shape[2] * (packed ? 2 : 1);
    product p = {
        .w = w,
        .weights = stack_of(w, GEMV_W, GEMV_W_SCALE, GEMV_ALPHA, k, blocked),
        .x = stack_of(w, GEMV_X, GEMV_X_SCALE, -1, k, blocked),
        .bias = view_of(w, GEMV_BIAS, 2),
        .expert_ids = view_of(w, GEMV_EXPERT_IDS, 1),
        .norm_weight = view_of(w, GEMV_NORM_WEIGHT, 1),
        .residual = view_of(w, GEMV_RESIDUAL, 3),
        .out = view_of(w, GEMV_OUT, 3),
        .k = k,
    };
    p.m = p.weights.rows;
    p.n = p.x.rows;
    for (int64_t l = 0; l < p.out.shape[0]; l++) {
        if (expert_of(&p, l) >= p.weights.values.shape[0]) blame(w, GEMV_EXPERT_IDS);
        multiply(&p, l);
    }
}
