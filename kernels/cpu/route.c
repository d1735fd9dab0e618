/* route. An item is a token. Experts and groups are compared by rank, where 0 is out of the
 * running. */
#include "kernels/cpu/kernel.h"
#include "proto/formats.h"

/* The first of the best, which is then out of the running. */
static int take_best(uint32_t *ranks, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (ranks[i] > ranks[best]) best = i;
    ranks[best] = 0;
    return best;
}

static void weigh(const route_shape *shape, const float *scores, float *weights) {
    if (shape->scoring == ROUTE_SIGMOID) {
        for (int e = 0; e < shape->experts; e++) weights[e] = sigmoid(scores[e]);
        return;
    }
    float largest = -INFINITY, sum = 0;
    for (int e = 0; e < shape->experts; e++) largest = fmaxf(largest, scores[e]);
    for (int e = 0; e < shape->experts; e++) sum += weights[e] = expf(scores[e] - largest);
    for (int e = 0; e < shape->experts; e++) weights[e] /= sum;
}

static void keep_best_groups(const route_shape *shape, const float *keys, uint32_t *ranks) {
    const int size = shape->experts / shape->groups;
    uint32_t groups[ROUTE_MAX_GROUPS] = {0}, members[ROUTE_MAX_EXPERTS];
    memcpy(members, ranks, shape->experts * sizeof *ranks);
    for (int g = 0, first = 0; g < shape->groups; g++, first += size) {
        float key = keys[first + take_best(members + first, size)];
        if (shape->group_score == ROUTE_TOP2) key += keys[first + take_best(members + first, size)];
        groups[g] = float_to_rank(key);
    }
    for (int i = 0; i < shape->top_groups; i++) take_best(groups, shape->groups);
    for (int e = 0; e < shape->experts; e++)
        if (groups[e / size] != 0) ranks[e] = 0;
}

static void route_token(const void *context, int64_t token) {
    const route_args *args = context;
    const route_shape *shape = &args->shape;
    int32_t *ids = (int32_t *)address(&args->expert_ids, token, 0);
    float *chosen = (float *)address(&args->expert_weights, token, 0);
    if (present(&args->live) && read_index(&args->live, token, 0) < 0) {
        memset(ids, -1, (shape->top_k + shape->shared) * sizeof *ids);
        memset(chosen, 0, (shape->top_k + shape->shared) * sizeof *chosen);
        return;
    }
    const float *scores = (const float *)address(&args->scores, token, 0);
    float weights[ROUTE_MAX_EXPERTS] = {0}, keys[ROUTE_MAX_EXPERTS];
    uint32_t ranks[ROUTE_MAX_EXPERTS] = {0};
    weigh(shape, scores, weights);
    memcpy(keys, shape->by_score ? scores : weights, shape->experts * sizeof *keys);
    if (present(&args->bias)) add_row(keys, args->bias.data, args->bias.dtype, shape->experts);
    for (int e = 0; e < shape->experts; e++) ranks[e] = float_to_rank(keys[e]);
    if (shape->groups > 1) keep_best_groups(shape, keys, ranks);

    float sum = 0;
    for (int i = 0; i < shape->top_k; i++) {
        const int best = take_best(ranks, shape->experts);
        ids[i] = best;
        sum += chosen[i] = weights[best];
    }
    const float factor = shape->normalize ? args->scale / (sum + ROUTE_LEAST_SUM) : args->scale;
    for (int i = 0; i < shape->top_k; i++) chosen[i] *= factor;
    for (int i = 0; i < shape->shared; i++) {
        ids[shape->top_k + i] = shape->experts + i;
        chosen[shape->top_k + i] = shape->shared_gate ? sigmoid(scores[shape->experts]) : 1;
    }
}

static void run_route(const cpu_call *call) {
    const route_args *args = &call->args.route;
    parallel_for(args->tokens, grain_for((int64_t)args->shape.experts * args->shape.top_k * 16),
                 route_token, args);
}

static dcd_code plan_route(const device_info *device, const op_shape *shape, op_plan *plan,
                           dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_route, 0);
}

CPU_KERNEL(route, plan_route);
