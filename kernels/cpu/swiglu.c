/* swiglu. An item is a token. */
#include "kernels/cpu/kernel.h"

static void gate_token(const void *context, int64_t token) {
    const swiglu_args *args = context;
    for (int64_t first = 0; first < args->shape.width; first += ROW_PIECE) {
        const int count = (int)MIN(ROW_PIECE, args->shape.width - first);
        float gate[ROW_PIECE], up[ROW_PIECE];
        load_row(gate, address(&args->gate, token, first), args->gate.dtype, count);
        load_row(up, address(&args->up, token, first), args->up.dtype, count);
        for (int i = 0; i < count; i++) up[i] *= silu(gate[i]);
        store_row(address(&args->out, token, first), up, args->out.dtype, count);
    }
}

static void run_swiglu(const cpu_call *call) {
    const swiglu_args *args = &call->args.swiglu;
    parallel_for(args->tokens, grain_for(32 * (int64_t)args->shape.width), gate_token, args);
}

static dcd_code plan_swiglu(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_swiglu, 0);
}

CPU_KERNEL(swiglu, plan_swiglu);
