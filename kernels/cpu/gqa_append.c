/* gqa_append: an item is one token. */
#include "kernels/cpu/mla_cache.h"
#include "kernels/cpu/rope.h"

static void prepare_head(const gqa_append_args *args, const char *source, const operand *norm,
                         const token_turns *turns, float *values) {
    load_row(values, source, DCD_BF16, args->shape.columns);
    norm_head(values, args->shape.columns, norm, args->norm_offset, args->norm_eps);
    turn_head(turns, values);
}

static void store_head(const gqa_append_shape *shape, const paged_cache *cache, int32_t slot,
                       int head, const float *values) {
    char *row = cache_row_at(cache, &cache->kv, slot) + head * cache->kv.stride[2];
    if (shape->format == KV_FP8)
        store_e4m3(row, values, load_value(cache->scale.data, DCD_F32), shape->columns);
    else
        store_row(row, values, DCD_BF16, shape->columns);
}

static void append_token(const void *context, int64_t token) {
    const cpu_call *call = context;
    const gqa_append_args *args = &call->args.gqa_append;
    float values[GQA_MAX_COLUMNS];
    token_turns turns;
    find_turns(&args->rotation, token, &turns);
    for (int head = 0; head < args->heads; head++) {
        prepare_head(args, address(&args->q, token, head), &args->q_norm, &turns, values);
        store_row(address(&args->q_out, token, head), values, DCD_BF16, args->shape.columns);
    }
    const int32_t slot = read_slot(call, &args->slots, GQA_APPEND_SLOTS, token, &args->keys);
    for (int head = 0; slot >= 0 && head < args->kv_heads; head++) {
        prepare_head(args, address(&args->k, token, head), &args->k_norm, &turns, values);
        store_head(&args->shape, &args->keys, slot, head, values);
        load_row(values, address(&args->v, token, head), DCD_BF16, args->shape.columns);
        store_head(&args->shape, &args->values, slot, head, values);
    }
}

static void run_append(const cpu_call *call) {
    const gqa_append_args *args = &call->args.gqa_append;
    parallel_for(args->tokens, grain_for(8L * args->heads * args->shape.columns), append_token,
                 call);
}

static dcd_code plan_append(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_append, 0);
}

CPU_KERNEL(gqa_append, plan_append);
