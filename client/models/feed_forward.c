/* The SwiGLU network, alone and as a mixture of experts. */
#include "client/models/network.h"

#include "proto/ops/route.h"

typedef struct mlp {
    const linear *gate, *up, *down;
} mlp;

static mlp take_mlp(network *net, const char *name, int64_t width, bool biased) {
    arena *memory = &net->store.memory;
    const unsigned bias = biased ? WITH_BIAS : 0;
    mlp found;
    found.gate =
        layer_linear(net, arena_text(memory, "%s.gate_proj", name), width, net->width, bias);
    found.up = layer_linear(net, arena_text(memory, "%s.up_proj", name), width, net->width, bias);
    found.down =
        layer_linear(net, arena_text(memory, "%s.down_proj", name), net->width, width, bias);
    return found;
}

/* hidden = residual + mlp(norm(hidden)) */
static void run_mlp(network *net, const mlp *layers, norm before, dcd_tensor residual) {
    const piece inputs[] = {whole(layers->gate), whole(layers->up)};
    const int64_t width = layers->gate->rows;
    const dcd_tensor inner = token_rows(net, width);
    if (layers->gate->format == layers->up->format) {
        const matrix w = place_matrix(&net->store, (recipe){inputs, 2, .columns = net->width,
                                                            .deviation = keeping(net->width)});
        multiply(net, &w, net->hidden, (fusion){before, .swiglu = true}, inner);
    } else {
        const dcd_tensor both = project(net, net->hidden, before, inputs, 2, DCD_BF16);
        DCD_OP(net->builder, "swiglu", DCD_T("gate", dcd_slice(both, 1, 0, width)),
               DCD_T("up", dcd_slice(both, 1, width, width)), DCD_T("out", inner));
    }
    project_back(net, layers->down, inner, residual);
}

void add_mlp(network *net, int64_t width, bool biased) {
    const mlp layers = take_mlp(net, "mlp", width, biased);
    run_mlp(net, &layers, layer_norm(net, "post_attention_layernorm", net->width), net->hidden);
}

/* ---- Experts ---- */

/* The pieces of a stack of experts: two of `up` and one of `down` for each. */
typedef struct stack {
    piece *up, *down;
    int64_t count, width;
} stack;

static bool start_stack(network *net, stack *experts, int64_t most, int64_t width) {
    *experts = (stack){.up = arena_alloc(&net->store.memory, 3 * (size_t)most, sizeof(piece)),
                       .width = width};
    if (experts->up) experts->down = experts->up + 2 * most;
    return experts->up && net->error.code == DCD_OK;
}

/* A network that is wider than the stack's becomes several experts, whose outputs add up to its. */
static void push_mlp(stack *experts, const mlp *layers) {
    const int64_t width = experts->width;
    for (int64_t first = 0; first < layers->gate->rows; first += width, experts->count++) {
        experts->up[2 * experts->count] = (piece){layers->gate, first, .rows = width};
        experts->up[2 * experts->count + 1] = (piece){layers->up, first, .rows = width};
        experts->down[experts->count] =
            (piece){layers->down, .rows = layers->down->rows, .column = first};
    }
}

/* Checkpoints have a layer for each expert, or all in two tensors. */
static void push_routed(network *net, stack *experts, int64_t count) {
    const int64_t width = experts->width;
    const char *fused = layer_name(net, "mlp.experts.gate_up_proj");
    if (!checkpoint_find(net->store.files, fused)) {
        for (int64_t n = 0; n < count; n++) {
            const char *name = arena_text(&net->store.memory, "mlp.experts.%d", (int)n);
            const mlp layers = take_mlp(net, name, width, false);
            if (net->error.code != DCD_OK) return;
            push_mlp(experts, &layers);
        }
        return;
    }
    const linear *up = take_linear(&net->store, fused, count, 2 * width, net->width, 0);
    const linear *down = take_linear(&net->store, layer_name(net, "mlp.experts.down_proj"), count,
                                     net->width, width, 0);
    for (int64_t n = 0; n < count; n++, experts->count++) {
        experts->up[2 * n] = (piece){up, 0, width, .expert = n};
        experts->up[2 * n + 1] = (piece){up, width, width, .expert = n};
        experts->down[n] = (piece){down, 0, net->width, .expert = n};
    }
}

/* How many more experts the shared one makes, or 0 if it cannot join the stack. */
static int64_t shared_experts(const stack *experts, const mlp *shared, int64_t top_k) {
    const weight_format up = experts->up->layer->format, down = experts->down->layer->format;
    const int64_t count = shared->gate->rows / experts->width;
    const bool cuts_blocks =
        count > 1 && shared->down->factors.across > 1 && experts->width % FP8_BLOCK;
    const bool joins = shared->gate->format == up && shared->up->format == up &&
                       shared->down->format == down && !shared->gate->bias && !cuts_blocks &&
                       shared->gate->rows % experts->width == 0 && top_k + count <= ROUTE_MAX_PICKS;
    return joins ? count : 0;
}

/* out = residual + the weighted sum of the chosen experts of norm(hidden) */
static void run_stack(network *net, const stack *experts, norm before, dcd_tensor ids,
                      dcd_tensor shares, dcd_tensor residual, dcd_tensor out) {
    const int64_t count = experts->count;
    const matrix up = place_matrix(&net->store, (recipe){experts->up, 2 * count, count, net->width,
                                                         .deviation = keeping(net->width)});
    const matrix down =
        place_matrix(&net->store, (recipe){experts->down, count, count, experts->width,
                                           .deviation = adding(net, experts->width)});
    DCD_OP(net->builder, "experts", DCD_T("x", net->hidden), DCD_T("norm_weight", before.weight),
           DCD_N("norm_eps", before.eps), DCD_N("norm_offset", net->norm_offset),
           DCD_T("expert_ids", ids), DCD_T("expert_weights", shares), DCD_T("w_up", up.w),
           DCD_T("w_up_scale", up.w_scale), DCD_T("up_alpha", up.alpha), DCD_T("w_down", down.w),
           DCD_T("w_down_scale", down.w_scale), DCD_T("down_alpha", down.alpha),
           DCD_T("residual", residual), DCD_T("out", out));
}

/* Fills `ids` and `shares` with each token's routed experts, and then `shared` more. */
static void route(network *net, const mixture *shape, norm before, int64_t shared, dcd_tensor *ids,
                  dcd_tensor *shares) {
    dcd_model_builder *builder = net->builder;
    const bool gated = shape->shared_gated && shared > 0;
    piece rows[2] = {
        whole(layer_linear(net, "mlp.gate", shape->experts, net->width, NEVER_QUANTISED))};
    if (gated)
        rows[1] =
            whole(layer_linear(net, "mlp.shared_expert_gate", 1, net->width, NEVER_QUANTISED));
    const dcd_tensor scores = project(net, net->hidden, before, rows, 1 + gated, DCD_F32);
    dcd_tensor bias = {0};
    if (shape->sigmoid)
        bias = take_vector(&net->store, layer_name(net, "mlp.gate." ROUTER_BIAS),
                           DCD_LAYOUT(DCD_F32, shape->experts), (spread){0, 0.01f});
    *ids = dcd_model_temporary(builder, DCD_LAYOUT(DCD_I32, DCD_TOKENS, shape->top_k + shared));
    *shares = dcd_model_temporary(builder, DCD_LAYOUT(DCD_F32, DCD_TOKENS, shape->top_k + shared));
    DCD_OP(builder, "route", DCD_T("scores", scores), DCD_T("bias", bias),
           DCD_T("live", pass_input(net, DCD_PASS_CACHE_SLOTS)), DCD_N("top_k", shape->top_k),
           DCD_S("scoring", shape->sigmoid ? "sigmoid" : "softmax"),
           DCD_N("groups", shape->groups ? shape->groups : 1),
           DCD_N("top_groups", shape->groups ? shape->top_groups : 1),
           DCD_S("group_score", shape->sigmoid ? "top2" : "max"),
           DCD_N("normalize", shape->normalize), DCD_N("scale", shape->scale),
           DCD_N("shared", shared), DCD_N("shared_gate", gated), DCD_T("expert_ids", *ids),
           DCD_T("expert_weights", *shares));
}

void add_experts(network *net, const mixture *shape) {
    const int64_t top_k = shape->top_k;
    if (top_k > shape->experts || top_k >= ROUTE_MAX_PICKS)
        config_refuse(net->config, "num_experts_per_tok",
                      "at most 31, and no more than the experts");
    const norm before = layer_norm(net, "post_attention_layernorm", net->width);
    stack routed, alone;
    if (!start_stack(net, &routed, shape->experts + ROUTE_MAX_PICKS, shape->width)) return;
    push_routed(net, &routed, shape->experts);
    mlp shared = {0};
    if (shape->shared_width)
        shared = take_mlp(net, shape->shared, shape->shared_width, shape->shared_biased);
    if (net->error.code != DCD_OK) return;

    const int64_t joined = shared.gate ? shared_experts(&routed, &shared, top_k) : 0;
    dcd_tensor ids, shares;
    if (joined || !shared.gate) {
        if (joined) push_mlp(&routed, &shared);
        route(net, shape, before, joined, &ids, &shares);
        run_stack(net, &routed, before, ids, shares, net->hidden, net->hidden);
        return;
    }
    const dcd_tensor sum = token_rows(net, net->width);
    route(net, shape, before, shape->shared_gated, &ids, &shares);
    run_stack(net, &routed, before, dcd_slice(ids, 1, 0, top_k), dcd_slice(shares, 1, 0, top_k),
              net->hidden, sum);
    if (!shape->shared_gated) {
        run_mlp(net, &shared, before, sum);
    } else if (start_stack(net, &alone, 1, shape->shared_width)) {
        push_mlp(&alone, &shared);
        run_stack(net, &alone, before, (dcd_tensor){0}, dcd_slice(shares, 1, top_k, 1), sum,
                  net->hidden);
    }
}
