/* route, by sorting. Where two candidates are closer than fp32 can tell, any choice will do. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>

typedef struct candidate {
    double key;
    int index;
} candidate;

/* NaN comes first, then the largest, then the lowest index. */
static int by_key(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (!isnan(a->key) != !isnan(b->key)) return isnan(a->key) ? -1 : 1;
    if (a->key > b->key || a->key < b->key) return a->key > b->key ? -1 : 1;
    return a->index - b->index;
}

/* Whether the first `taken` are the same, in the same order, whatever fp32 does to the keys. */
static bool sort(candidate *all, int count, int taken, double noise) {
    qsort(all, (size_t)count, sizeof *all, by_key);
    for (int i = 0; i < taken && i + 1 < count; i++) {
        const double gap = all[i].key - all[i + 1].key;
        if (gap > 0 && gap < noise * fabs(all[i].key)) return false;
    }
    return true;
}

static void weigh(const walk *w, const double *scores, int experts, double *weights) {
    double largest = -INFINITY, sum = 0;
    for (int e = 0; e < experts; e++) largest = fmax(largest, scores[e]);
    for (int e = 0; e < experts; e++) sum += exp(scores[e] - largest);
    for (int e = 0; e < experts; e++)
        weights[e] = w->call->options[ROUTE_SCORING] == ROUTE_SIGMOID
                         ? 1 / (1 + exp(-scores[e]))
                         : exp(scores[e] - largest) / sum;
}

/* Leaves the chosen at the front of `chosen`. False if the choice is too close to call. */
static bool choose(const walk *w, const double *scores, const double *weights, int experts,
                   candidate *chosen) {
    const double *options = w->call->options;
    const view bias = view_of(w, ROUTE_BIAS, 1);
    const int groups = (int)options[ROUTE_GROUPS], taken = (int)options[ROUTE_TOP_GROUPS],
              size = experts / groups;
    const bool top2 = taken < groups && options[ROUTE_GROUP_SCORE] == ROUTE_TOP2,
               by_weight = bias.dtype || top2;
    const double noise = by_weight ? 4e-6 : 0;
    candidate all[ROUTE_MAX_EXPERTS], best[ROUTE_MAX_GROUPS];
    for (int e = 0; e < experts; e++)
        all[e] = (candidate){
            by_weight ? weights[e] + (bias.dtype ? view_get(&bias, e, 0) : 0) : scores[e], e};
    for (int g = 0; g < groups; g++) {
        candidate *members = all + (ptrdiff_t)g * size;
        sort(members, size, 0, 0);
        best[g] = (candidate){members[0].key + (top2 ? members[1].key : 0), g};
    }
    const bool clear = sort(best, groups, taken < groups ? taken : 0, noise);
    for (int i = 0; i < taken * size; i++) chosen[i] = all[best[i / size].index * size + i % size];
    return sort(chosen, taken * size, (int)options[ROUTE_TOP_K], noise) && clear;
}

static bool route_token(const walk *w, int64_t token, double *ids, double *results) {
    const double *options = w->call->options;
    const view source = view_of(w, ROUTE_SCORES, 2);
    const int experts = (int)(source.shape[1] - (int)options[ROUTE_SHARED_GATE]),
              top_k = (int)options[ROUTE_TOP_K];
    double scores[ROUTE_MAX_EXPERTS + 1], weights[ROUTE_MAX_EXPERTS], sum = 0;
    candidate chosen[ROUTE_MAX_EXPERTS] = {0};
    ref_get_row(DCD_F32, view_at(&source, token, 0, 0), source.shape[1], scores);
    weigh(w, scores, experts, weights);
    const bool clear = choose(w, scores, weights, experts, chosen);
    for (int i = 0; i < top_k; i++) sum += weights[chosen[i].index];
    for (int i = 0; i < top_k; i++) {
        ids[i] = chosen[i].index;
        results[i] = options[ROUTE_SCALE] * weights[chosen[i].index] /
                     (options[ROUTE_NORMALIZE] != 0 ? sum + 1e-20 : 1);
    }
    for (int i = 0; i < (int)options[ROUTE_SHARED]; i++) {
        ids[top_k + i] = experts + i;
        results[top_k + i] = options[ROUTE_SHARED_GATE] != 0 ? 1 / (1 + exp(-scores[experts])) : 1;
    }
    return clear;
}

void walk_route(walk *w) {
    const view live = view_of(w, ROUTE_LIVE, 1), ids = view_of(w, ROUTE_IDS, 2),
               weights = view_of(w, ROUTE_WEIGHTS, 2);
    const int64_t picks = ids.shape[1];
    for (int64_t t = 0; t < ids.shape[0]; t++) {
        double chosen[2 * ROUTE_MAX_PICKS], results[2 * ROUTE_MAX_PICKS] = {0};
        for (int64_t i = 0; i < picks; i++) chosen[i] = -1;
        const bool clear =
            (live.dtype && view_index(&live, t, 0) < 0) || route_token(w, t, chosen, results);
        emit_exact(w, &ids, view_at(&ids, t, 0, 0), DCD_I32, picks, clear ? chosen : NULL);
        emit(w, row_in(&weights, view_at(&weights, t, 0, 0), picks, clear ? results : NULL));
    }
}
