/* rms_norm. An item is a row, which is read once for its squares and once more to be scaled. */
#include "kernels/cpu/kernel.h"

static char *place(const rms_norm_args *args, const operand *tensor, int64_t row, int64_t column) {
    return address(tensor, row / args->inner, row % args->inner) + column * sizeof(uint16_t);
}

static void norm_row(const void *context, int64_t row) {
    const rms_norm_args *args = context;
    const operand *source = present(&args->residual) ? &args->residual : &args->x;
    const int32_t width = args->shape.width;
    float values[ROW_PIECE], weights[ROW_PIECE], squares = 0;
    for (int64_t first = 0; first < width; first += ROW_PIECE) {
        const int count = (int)MIN(ROW_PIECE, width - first);
        char *piece = place(args, source, row, first);
        if (present(&args->residual)) {
            load_row(values, piece, source->dtype, count);
            add_row(values, place(args, &args->x, row, first), source->dtype, count);
            store_row(piece, values, source->dtype, count);
        }
        load_row(values, piece, source->dtype, count);
        squares += row_dot(values, values, count);
    }
    const float factor = 1 / sqrtf(squares / (float)width + args->eps);
    for (int64_t first = 0; first < width; first += ROW_PIECE) {
        const int count = (int)MIN(ROW_PIECE, width - first);
        load_row(values, place(args, source, row, first), source->dtype, count);
        load_row(weights, address(&args->weight, first, 0), args->weight.dtype, count);
        scale_row(values, weights, args->offset, factor, count);
        store_row(place(args, &args->out, row, first), values, source->dtype, count);
    }
}

static void run_rms_norm(const cpu_call *call) {
    const rms_norm_args *args = &call->args.rms_norm;
    parallel_for(args->rows, grain_for(8 * (int64_t)args->shape.width), norm_row, args);
}

static dcd_code plan_rms_norm(const device_info *device, const op_shape *shape, op_plan *plan,
                              dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_rms_norm, 0);
}

CPU_KERNEL(rms_norm, plan_rms_norm);
