/* copy: an item is one pair of rows. */
#include "kernels/cpu/kernel.h"

static int32_t row_of_pair(const operand *rows, int64_t pair) {
    return present(rows) ? read_index(rows, pair, 0) : (int32_t)pair;
}

static void copy_pair(const void *context, int64_t pair) {
    const cpu_call *call = context;
    const copy_args *args = &call->args.copy;
    const int32_t to = row_of_pair(&args->dst_rows, pair);
    if (to < 0) return;
    if (to >= args->dst_count) {
        report_index(call, COPY_DST_ROWS, pair, to);
        return;
    }
    const int32_t from = row_of_pair(&args->src_rows, pair);
    if (from >= args->src_count) {
        report_index(call, COPY_SRC_ROWS, pair, from);
        return;
    }
    for (int64_t run = 0; run < args->row.count; run++) {
        const run_offsets offsets = locate_run(&args->row, run);
        char *destination = address(&args->dst, to, 0) + offsets.dst;
        if (from < 0)
            memset(destination, 0, args->row.length);
        else
            memmove(destination, address(&args->src, from, 0) + offsets.src, args->row.length);
    }
}

static void run_copy(const cpu_call *call) {
    const copy_args *args = &call->args.copy;
    parallel_for(args->pairs, grain_for(args->row.count * args->row.length), copy_pair, call);
}

static dcd_code plan_copy(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_copy, 0);
}

CPU_KERNEL(copy, plan_copy);
