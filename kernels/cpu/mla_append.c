/* mla_append: an item is one token. */
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/mla_cache.h"

static void append_token(const void *context, int64_t token) {
    const cpu_call *call = context;
    const mla_append_args *args = &call->args.mla_append;
    const int32_t slot = read_index(&args->slots, token, 0);
    if (slot < 0) return;
    if (slot >= cache_rows(&args->cache)) {
        report_index(call, APPEND_SLOTS, token, slot);
        return;
    }
    float values[MLA_KEY];
    load_row(values, address(&args->rows, token, 0), args->shape.rows_dtype, MLA_KEY);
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
