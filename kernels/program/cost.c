#include "kernels/program/cost.h"

#include "proto/layout.h"

#include <math.h>

static double bytes_of(const op_call *call, int tensor) {
    const dcd_layout *layout = &call->tensors[tensor].layout;
    return layout->dtype ? (double)layout_bytes(layout) : 0;
}

int cost_depends_on(const op_call *call) {
    const int tensor = call->op == OP_EXPERTS      ? EXPERTS_IDS
                       : call->op == OP_GQA_DECODE ? GQA_KV_LENS
                       : call->op == OP_MLA_DECODE ? MLA_KV_LENS
                                                   : -1;
    return tensor >= 0 && call->tensors[tensor].layout.dtype ? tensor : -1;
}

/* Each chosen expert counts once. */
static call_cost experts_cost(const op_call *call, const op_checked *checked, const int32_t *ids) {
    const experts_shape *shape = &checked->shape.experts;
    const double pairs = (double)shape->tokens * shape->picks;
    const double flops_each = 6.0 * shape->hidden * shape->width;
    if (!ids) return (call_cost){checked->bytes, pairs * flops_each, 0};
    call_cost cost = {0};
    bool seen[EXPERTS_MAX] = {0};
    const int64_t pitch = checked->args.experts.expert_ids.stride[0] / (int64_t)sizeof *ids;
    for (int64_t token = 0; token < shape->tokens; token++) {
        for (int pick = 0; pick < shape->picks; pick++) {
            const int32_t id = ids[token * pitch + pick];
            if (id < 0 || id >= shape->experts) continue;
            cost.flops += flops_each;
            cost.experts += !seen[id];
            seen[id] = true;
        }
    }
    const double all = bytes_of(call, EXPERTS_W_UP) + bytes_of(call, EXPERTS_W_UP_SCALE) +
                       bytes_of(call, EXPERTS_W_DOWN) + bytes_of(call, EXPERTS_W_DOWN_SCALE);
    cost.bytes =
        checked->bytes - all / shape->experts * (fmin(pairs, shape->experts) - cost.experts);
    return cost;
}

/* The queries are taken to be spread evenly over the requests that have any rows. */
static call_cost attention_cost(const op_call *call, const attention_args *args,
                                const int32_t *lengths) {
    const attention_shape *shape = &args->shape;
    const bool is_gqa = call->op == OP_GQA_DECODE;
    const double cache = is_gqa ? 2 * bytes_of(call, GQA_K_CACHE) : bytes_of(call, MLA_KV);
    const double row_bytes = cache / fmax((double)args->cache.pages * args->cache.page_size, 1);
    double rows = 0, requests = 0;
    for (int i = 0; i < shape->batch; i++) {
        rows += fmax(lengths[i], 0);
        requests += lengths[i] > 0;
    }
    const double queries = shape->tokens / fmax(requests, 1);
    const double pairs = fmax(queries * (rows - requests * (queries - 1) / 2), rows);
    return (call_cost){rows * row_bytes + bytes_of(call, is_gqa ? GQA_Q : MLA_Q) +
                           bytes_of(call, is_gqa ? GQA_OUT : MLA_OUT),
                       2 * pairs * shape->heads * shape->kv_heads *
                           (shape->key_columns + shape->value_columns),
                       0};
}

call_cost cost_of(const op_call *call, const op_checked *checked, const int32_t *values) {
    const gemv_shape *product = &checked->shape.gemv;
    if (call->op == OP_EXPERTS) return experts_cost(call, checked, values);
    if (values) return attention_cost(call, &checked->args.mla_decode, values);
    if (!op_is_gemv(call->op)) return (call_cost){checked->bytes, 0, 0};
    return (call_cost){checked->bytes, 2.0 * product->m * product->k * product->n * product->l, 0};
}
