/* embed. An item is a token. */
#include "kernels/cpu/kernel.h"

static void embed_token(const void *context, int64_t token) {
    const cpu_call *call = context;
    const embed_args *args = &call->args.embed;
    const int32_t id = read_index(&args->ids, token, 0), width = args->shape.width;
    if (id >= args->rows) report_index(call, EMBED_IDS, token, id);
    if (id < 0 || id >= args->rows) {
        memset(address(&args->out, token, 0), 0, width * sizeof(uint16_t));
        return;
    }
    for (int64_t first = 0; first < width; first += ROW_PIECE) {
        const int count = (int)MIN(ROW_PIECE, width - first);
        float values[ROW_PIECE];
        load_row(values, address(&args->table, id, first), args->table.dtype, count);
        store_row(address(&args->out, token, first), values, DCD_BF16, count);
    }
}

static void run_embed(const cpu_call *call) {
    const embed_args *args = &call->args.embed;
    parallel_for(args->tokens, grain_for(4 * (int64_t)args->shape.width), embed_token, call);
}

static dcd_code plan_embed(const device_info *device, const op_shape *shape, op_plan *plan,
                           dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_embed, 0);
}

CPU_KERNEL(embed, plan_embed);
