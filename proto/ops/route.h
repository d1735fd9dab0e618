/* route: which experts each token takes, and with what weights. */
#ifndef DECODED_PROTO_OPS_ROUTE_H
#define DECODED_PROTO_OPS_ROUTE_H

#include "proto/ops/declare.h"

enum { ROUTE_MAX_EXPERTS = 1024, ROUTE_MAX_PICKS = 32, ROUTE_MAX_GROUPS = 32 };

#define ROUTE_LEAST_SUM 1e-20f /* is added to the sum that normalises */

typedef enum route_scoring { ROUTE_SOFTMAX, ROUTE_SIGMOID } route_scoring;
typedef enum route_group_score { ROUTE_MAX, ROUTE_TOP2 } route_group_score;

#define ROUTE_TENSORS(X)                                                                           \
    X(ROUTE_SCORES, scores, 2, INPUT, "[T, E] f32 logits; with shared_gate, one column more")      \
    X(ROUTE_BIAS, bias, 1, INPUT | OPTIONAL | WEIGHT,                                              \
      "[E] f32, bf16 or f16; affects only the choice")                                             \
    X(ROUTE_LIVE, live, 1, INPUT | OPTIONAL | INDEX,                                               \
      "[T]; negative marks padding, which gets no expert")                                         \
    X(ROUTE_IDS, expert_ids, 2, OUTPUT, "[T, top_k + shared] i32, the best first")                 \
    X(ROUTE_WEIGHTS, expert_weights, 2, OUTPUT, "[T, top_k + shared] f32")
#define ROUTE_OPTIONS(X)                                                                           \
    X(ROUTE_TOP_K, top_k, WHOLE(REQUIRED, 1, ROUTE_MAX_PICKS), "experts that a token chooses")     \
    X(ROUTE_SCORING, scoring, CHOICE(ROUTE_SOFTMAX, "softmax", "sigmoid"),                         \
      "turns scores into weights")                                                                 \
    X(ROUTE_GROUPS, groups, WHOLE(1, 1, ROUTE_MAX_GROUPS), "equal runs of experts")                \
    X(ROUTE_TOP_GROUPS, top_groups, WHOLE(1, 1, ROUTE_MAX_GROUPS),                                 \
      "groups that a token chooses from")                                                          \
    X(ROUTE_GROUP_SCORE, group_score, CHOICE(ROUTE_MAX, "max", "top2"),                            \
      "a group's best expert, or the sum of its best two")                                         \
    X(ROUTE_NORMALIZE, normalize, FLAG(false), "the chosen weights are divided by their sum")      \
    X(ROUTE_SCALE, scale, NUMBER(1, -FLT_MAX), "multiplies the chosen weights")                    \
    X(ROUTE_SHARED, shared, WHOLE(0, 0, ROUTE_MAX_PICKS),                                          \
      "experts E, E + 1, ... that every token takes")                                              \
    X(ROUTE_SHARED_GATE, shared_gate, FLAG(false),                                                 \
      "their weight is the sigmoid of the last column, not 1")
enum { ROUTE_TENSORS(OP_CONSTANT) };
enum { ROUTE_OPTIONS(OP_CONSTANT) };

typedef struct route_shape {
    int32_t experts, top_k, shared;
    int32_t groups, top_groups; /* both 1 if every group is taken */
    route_scoring scoring;
    route_group_score group_score;
    bool normalize, shared_gate;
    /* Experts rank as their scores do, which tell apart those whose weights round alike. */
    bool by_score;
} route_shape;

typedef struct route_args {
    route_shape shape;
    ROUTE_TENSORS(OP_OPERAND)
    int32_t tokens;
    float scale;
} route_args;

#endif
