/* mla_append: an item is one token. */
#include "kernels/cpu/mla_cache.h"
#include "kernels/cpu/rope.h"

static void append_token(const void *context, int64_t token) {
    const cpu_call *call = context;
    const mla_append_args *args = &call->args.mla_append;
    const dcd_dtype dtype = args->shape.rows_dtype;
    token_turns turns;
    find_turns(&args->rotation, token, &turns);
    turn_heads(&turns, &args->q_rope, &args->q_out, token, args->heads);
    const int32_t slot = read_slot(call, &args->slots, APPEND_SLOTS, token, &args->cache);
    if (slot < 0) return;

    float values[MLA_KEY];
    uint16_t rounded[MLA_KEY];
    load_row(values, address(&args->rows, token, 0), dtype, MLA_KEY);
    norm_head(values, MLA_VALUE, &args->norm_weight, 0, args->norm_eps);
    turn_head(&turns, values + MLA_VALUE);
    store_row((char *)rounded, values, dtype, MLA_KEY);
    load_row(values, (char *)rounded, dtype, MLA_KEY);
    store_cache_row(&args->cache, args->shape.format, slot, values);
}

static void run_append(const cpu_call *call) {
    parallel_for(call->args.mla_append.tokens, grain_for(sizeof(float[MLA_KEY])), append_token,
                 call);
}

static dcd_code plan_append(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_append, 0);
}

CPU_KERNEL(mla_append, plan_append);
