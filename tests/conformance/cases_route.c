/* route, as each family of models uses it, and at its limits. */
#include "tests/conformance/trial.h"

#include <math.h>

typedef struct router {
    const char *name;
    int experts, top_k;
    route_scoring scoring;
    bool normalize;
    int shared;
    bool shared_gate;
    dcd_dtype bias;
    int groups, top_groups;
    route_group_score group_score;
} router;

static const router ROUTERS[] = {
    {"qwen3_5", 256, 8, ROUTE_SOFTMAX, true, 1, true},
    {"qwen3_next", 512, 10, ROUTE_SOFTMAX, true, 1, true},
    {"deepseek_v2_lite", 64, 6, ROUTE_SOFTMAX, false, 2},
    {"deepseek_v2", 160, 6, ROUTE_SOFTMAX, false, 2, false, DCD_NO_DTYPE, 8, 3},
    {"deepseek_v3", 256, 8, ROUTE_SIGMOID, true, 1, false, DCD_F32, 8, 4, ROUTE_TOP2},
    {"glm4_moe_lite", 64, 4, ROUTE_SIGMOID, true, 1, false, DCD_BF16, 1, 1, ROUTE_TOP2},
    {"biased_softmax", 77, 5, ROUTE_SOFTMAX, true, 0, false, DCD_F16, 7, 2},
    {"top2_without_bias", 12, 4, ROUTE_SIGMOID, false, 0, false, DCD_NO_DTYPE, 6, 2, ROUTE_TOP2},
    {"one", 1, 1},
    {"all", 7, 7, ROUTE_SIGMOID},
    {"most", 1024, 32, ROUTE_SOFTMAX, true, 32, true, DCD_NO_DTYPE, 32, 31},
};

static op_call build_route(trial *t, const router *r, int tokens) {
    op_call call = new_call(OP_ROUTE);
    call.tensors[ROUTE_SCORES] = normal(t, DCD_F32, SHAPE(tokens, r->experts + r->shared_gate), 2);
    if (r->bias) call.tensors[ROUTE_BIAS] = normal(t, r->bias, SHAPE(r->experts), 0.2);
    call.options[ROUTE_TOP_K] = r->top_k;
    call.options[ROUTE_SCORING] = r->scoring;
    call.options[ROUTE_NORMALIZE] = r->normalize;
    call.options[ROUTE_SCALE] = r->shared_gate ? 1 : 2.5;
    call.options[ROUTE_SHARED] = r->shared;
    call.options[ROUTE_SHARED_GATE] = r->shared_gate;
    call.options[ROUTE_GROUPS] = r->groups ? r->groups : 1;
    call.options[ROUTE_TOP_GROUPS] = r->groups ? r->top_groups : 1;
    call.options[ROUTE_GROUP_SCORE] = r->group_score;
    add_outputs(t, &call);
    return call;
}

/* The scores of one token for each way to be awkward. */
static double odd_score(trial *t, int token, int expert, double usual) {
    switch (token) {
    case 0:
        return 0;
    case 1:
        return (double)ref_between(&t->random, -1, 1);
    case 2:
        return expert / 64.0 - 8;
    case 3:
        return -expert / 64.0;
    case 4:
        return expert % 3 == 1 ? -INFINITY : usual;
    default:
        return NAN; /* padding */
    }
}

static void odd_tokens(trial *t, const router *r) {
    op_call call = build_route(t, r, 6);
    const op_tensor scores = call.tensors[ROUTE_SCORES];
    const int width = r->experts + r->shared_gate;
    for (int i = 0; i < 6 * width; i++)
        set_value(scores, i, odd_score(t, i / width, i % width, value_at(scores, i)));
    call.tensors[ROUTE_LIVE] = indices(t, SHAPE(6), (const int32_t[]){0, 7, INT32_MAX, 1, 2, -1});
    check(t, &call);
    note(t, "a NaN among the scores of a live token");
    set_value(scores, width + r->experts / 2, NAN);
    *index_at(call.tensors[ROUTE_LIVE], 5) = 0;
    check(t, &call);
}

SUITE(route) {
    for (const router *r = ROUTERS; r < ROUTERS + COUNT_OF(ROUTERS); r++) {
        for (int tokens = 3; tokens <= 300; tokens *= 100) {
            if (!begin(t, tokens == 3 ? SMALL : LARGE, "route/%s/t%d", r->name, tokens)) continue;
            t->packing = tokens == 3 ? SKEWED : DENSE;
            const op_call call = build_route(t, r, tokens);
            check(t, &call);
        }
        if (begin(t, SMALL, "route/%s/ties_padding_and_nan", r->name)) odd_tokens(t, r);
    }
    if (begin(t, SMALL, "route/scores_far_apart")) {
        const op_call call = build_route(t, ROUTERS, 2);
        ref_fill_normal(&t->random, &call.tensors[ROUTE_SCORES], 1000);
        check(t, &call);
    }
    if (begin(t, SMALL, "route/batch_of_0")) {
        const op_call call = build_route(t, ROUTERS, 0);
        check(t, &call);
    }
}
