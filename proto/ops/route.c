/* The shape check of route. */
#include "proto/ops/check.h"

static int32_t whole(const op_call *call, int option) { return (int32_t)call->options[option]; }

static int64_t experts_of(const op_call *call) {
    return extent(call, ROUTE_SCORES, 1) - whole(call, ROUTE_SHARED_GATE);
}

static dcd_code check_choice(const op_call *call, int32_t experts, dcd_error *error) {
    const int32_t groups = whole(call, ROUTE_GROUPS), taken = whole(call, ROUTE_TOP_GROUPS);
    if (experts % groups != 0)
        return fail(error, DCD_BAD_ARGUMENT, "groups: got %d, needs a divisor of the %d experts",
                    groups, experts);
    if (taken > groups)
        return fail(error, DCD_BAD_ARGUMENT, "top_groups: got %d, needs at most groups, %d", taken,
                    groups);
    if (taken < groups && groups == experts && whole(call, ROUTE_GROUP_SCORE) == ROUTE_TOP2)
        return fail(error, DCD_BAD_ARGUMENT, "group_score: top2 needs two experts in a group");
    if (whole(call, ROUTE_TOP_K) > experts / groups * taken)
        return fail(error, DCD_BAD_ARGUMENT,
                    "top_k: got %d, needs at most the %d experts that a token can choose from",
                    whole(call, ROUTE_TOP_K), experts / groups * taken);
    if (whole(call, ROUTE_SHARED_GATE) && whole(call, ROUTE_SHARED) == 0)
        return fail(error, DCD_BAD_ARGUMENT, "shared: got 0, needs 1 or more with shared_gate");
    return DCD_OK;
}

dcd_code infer_route(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(ROUTE_SCORES, ONLY(DCD_F32), "[T, E]", ANY, ANY);
    const int64_t tokens = extent(call, ROUTE_SCORES, 0), experts = experts_of(call);
    if (tokens > MAX_TOKENS) REFUSE(ROUTE_SCORES, "at most %d tokens", MAX_TOKENS);
    if (experts < 1 || experts > ROUTE_MAX_EXPERTS)
        REFUSE(ROUTE_SCORES, "1 to %d experts", ROUTE_MAX_EXPERTS);
    EXPECT(ROUTE_BIAS, FLOAT_TYPES, "[E]", experts);
    EXPECT(ROUTE_LIVE, ONLY(DCD_I32), "[T]", tokens);
    TRY(check_choice(call, (int32_t)experts, error));
    const int64_t picks = whole(call, ROUTE_TOP_K) + whole(call, ROUTE_SHARED);
    outputs[ROUTE_IDS] = dcd_dense(DCD_I32, DIMS(tokens, picks));
    outputs[ROUTE_WEIGHTS] = dcd_dense(DCD_F32, DIMS(tokens, picks));
    return DCD_OK;
}

dcd_code bind_route(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    route_args *args = &checked->args.route;
    ROUTE_TENSORS(BIND_OPERAND)
    args->tokens = (int32_t)extent(call, ROUTE_SCORES, 0);
    args->scale = (float)call->options[ROUTE_SCALE];

    route_shape *shape = &args->shape;
    const bool grouped = whole(call, ROUTE_TOP_GROUPS) < whole(call, ROUTE_GROUPS);
    shape->experts = (int32_t)experts_of(call);
    shape->top_k = whole(call, ROUTE_TOP_K);
    shape->shared = whole(call, ROUTE_SHARED);
    shape->groups = grouped ? whole(call, ROUTE_GROUPS) : 1;
    shape->top_groups = grouped ? whole(call, ROUTE_TOP_GROUPS) : 1;
    shape->scoring = (route_scoring)whole(call, ROUTE_SCORING);
    shape->group_score = grouped ? (route_group_score)whole(call, ROUTE_GROUP_SCORE) : ROUTE_MAX;
    shape->normalize = whole(call, ROUTE_NORMALIZE);
    shape->shared_gate = whole(call, ROUTE_SHARED_GATE);
    shape->by_score = !has(call, ROUTE_BIAS) && shape->group_score == ROUTE_MAX;

    checked->empty = args->tokens == 0;
    checked->bytes = checked->work = bytes_of(call, ROUTE_SCORES) + 2 * bytes_of(call, ROUTE_IDS);
    return DCD_OK;
}
