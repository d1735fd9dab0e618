/* gemv, fp8_gemv and nvfp4_gemv. An item is one tile. Neighbours share their weights. */
#include "kernels/cpu/tile.h"

static int32_t width_of(const gemv_shape *shape) { return shape->swiglu ? shape->m / 2 : shape->m; }

static product product_of(const gemv_args *args, int64_t l, int64_t expert) {
    const gemv_shape *shape = &args->shape;
    return (product){
        .w = {entry_of(&args->w, expert), entry_of(&args->w_scale, expert), shape->w_dtype,
              shape->scale_rows, shape->blocked},
        .x = {entry_of(&args->x, l), entry_of(&args->x_scale, l), shape->x_dtype, 1,
              shape->blocked},
        .k = shape->k,
        .alpha = entry_of(&args->alpha, expert),
        .bias = entry_of(&args->bias, expert),
        .norm_weight = args->norm_weight,
        .norm_eps = args->norm_eps,
        .norm_offset = args->norm_offset,
        .up_rows = shape->m - width_of(shape),
    };
}

static void store_tile(const gemv_args *args, int64_t l, tile *out) {
    const operand residual = entry_of(&args->residual, l), target = entry_of(&args->out, l);
    for (int t = 0; t < out->tokens; t++) {
        if (present(&residual))
            add_row(out->sums[t], address(&residual, out->x_rows[t], out->first_row),
                    residual.dtype, out->rows);
        store_row(address(&target, out->x_rows[t], out->first_row), out->sums[t], target.dtype,
                  out->rows);
    }
}

static void compute_tile(const void *context, int64_t item) {
    const cpu_call *call = context;
    const gemv_args *args = &call->args.gemv;
    const gemv_shape *shape = &args->shape;
    const int64_t across = divide_up(shape->n, TILE_TOKENS),
                  down = divide_up(width_of(shape), TILE_ROWS);
    const int64_t l = item / across / down;
    const int32_t first_token = (int32_t)(item % across * TILE_TOKENS);
    tile out;
    out.first_row = (int32_t)(item / across % down * TILE_ROWS);
    out.rows = MIN(TILE_ROWS, width_of(shape) - out.first_row);
    out.tokens = MIN(TILE_TOKENS, shape->n - first_token);
    for (int t = 0; t < out.tokens; t++) out.x_rows[t] = first_token + t;

    const int64_t expert = shape->routed ? read_index(&args->expert_ids, l, 0) : l;
    if (expert >= shape->experts) report_index(call, GEMV_EXPERT_IDS, l, (int32_t)expert);
    if (expert >= 0 && expert < shape->experts) {
        const product p = product_of(args, l, expert);
        multiply_tile(&p, &out);
    } else {
        memset(out.sums, 0, sizeof out.sums);
    }
    store_tile(args, l, &out);
}

static void run_gemv(const cpu_call *call) {
    const gemv_shape *shape = &call->args.gemv.shape;
    const int64_t tiles = divide_up(shape->n, TILE_TOKENS) * divide_up(width_of(shape), TILE_ROWS);
    const int64_t tile_bytes = (int64_t)shape->k * TILE_ROWS * (1 + MIN(shape->n, TILE_TOKENS));
    parallel_for(shape->l * tiles, grain_for(tile_bytes), compute_tile, call);
}

static dcd_code plan_gemv(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_gemv, 0);
}

CPU_KERNEL(gemv, plan_gemv);
