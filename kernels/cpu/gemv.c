/* nvfp4_gemv and gemv. An item is TILE_ROWS rows of one matrix. It walks K in chunks: the chunk of
 * every token is widened once, then each row's chunk is widened and multiplied with them all. A
 * token's sum never meets another's, so its bits do not depend on N. */
#include "kernels/cpu/kernel.h"
#include "proto/formats.h"

enum { TILE_ROWS = 64, CHUNK = 512 };

/* The weights of one expert, or the tokens of one l. */
typedef struct matrix {
    const operand *values, *scales;
    dcd_dtype dtype;
    int64_t index;
} matrix;

static float group_scale(const gemv_shape *shape, const matrix *source, int64_t row,
                         int64_t group) {
    if (!shape->blocked)
        return e4m3_to_float((uint8_t)address(source->scales, source->index, row)[group]);
    /* Tiles of 128 rows by 4 groups, in which rows that are 32 apart lie side by side. */
    const int64_t tile = row / 128 * divide_up(shape->k / GEMV_GROUP, 4) + group / 4;
    const int64_t offset = tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
    return e4m3_to_float((uint8_t)address(source->scales, source->index, 0)[offset]);
}

static void load_chunk(float *values, const gemv_shape *shape, const matrix *source, int64_t row,
                       int64_t first, int count) {
    const char *start = address(source->values, source->index, row);
    if (source->dtype != DCD_E2M1) {
        load_row(values, start + first * sizeof(uint16_t), source->dtype, count);
        return;
    }
    for (int i = 0; i < count; i += GEMV_GROUP) {
        const float scale = group_scale(shape, source, row, (first + i) / GEMV_GROUP);
        load_e2m1(values + i, start + (first + i) / 2, scale, GEMV_GROUP);
    }
}

typedef struct tile {
    int64_t l, expert, first_row;
    int rows;
    float sums[GEMV_MAX_TOKENS][TILE_ROWS];
} tile;

static void multiply(const gemv_args *args, tile *out) {
    const gemv_shape *shape = &args->shape;
    const matrix w = {&args->w, &args->w_scale, shape->w_dtype, out->expert};
    const matrix x = {&args->x, &args->x_scale, shape->x_dtype, out->l};
    float tokens[GEMV_MAX_TOKENS][CHUNK], weights[CHUNK];
    for (int64_t first = 0; first < shape->k; first += CHUNK) {
        const int count = (int)MIN(CHUNK, shape->k - first);
        for (int n = 0; n < shape->n; n++) load_chunk(tokens[n], shape, &x, n, first, count);
        for (int i = 0; i < out->rows; i++) {
            load_chunk(weights, shape, &w, out->first_row + i, first, count);
            for (int n = 0; n < shape->n; n++)
                out->sums[n][i] += row_dot(weights, tokens[n], count);
        }
    }
}

static float row_term(const operand *terms, const tile *out, int row, float otherwise) {
    if (!present(terms)) return otherwise;
    return load_value(address(terms, out->expert, out->first_row + row), terms->dtype);
}

static void apply_alpha_and_bias(const gemv_args *args, tile *out) {
    for (int i = 0; i < out->rows; i++) {
        const float alpha = row_term(&args->alpha, out, i, 1);
        const float bias = row_term(&args->bias, out, i, 0);
        for (int n = 0; n < args->shape.n; n++) out->sums[n][i] = alpha * out->sums[n][i] + bias;
    }
}

static void compute_tile(const void *context, int64_t item) {
    const cpu_call *call = context;
    const gemv_args *args = &call->args.gemv;
    const gemv_shape *shape = &args->shape;
    const int64_t tiles = divide_up(shape->m, TILE_ROWS);
    tile out = {.l = item / tiles, .first_row = item % tiles * TILE_ROWS};
    out.rows = (int)MIN(TILE_ROWS, shape->m - out.first_row);
    out.expert = shape->routed ? read_index(&args->expert_ids, out.l, 0) : out.l;

    if (out.expert >= shape->experts) {
        report_index(call, GEMV_EXPERT_IDS, out.l, (int32_t)out.expert);
    } else if (out.expert >= 0) {
        multiply(args, &out);
        apply_alpha_and_bias(args, &out);
    }
    const size_t offset = out.first_row * dcd_dtype_size(shape->out_dtype);
    for (int n = 0; n < shape->n; n++)
        store_row(address(&args->out, out.l, n) + offset, out.sums[n], shape->out_dtype, out.rows);
}

static void run_gemv(const cpu_call *call) {
    const gemv_shape *shape = &call->args.gemv.shape;
    const int64_t tile_bytes = (int64_t)shape->k * TILE_ROWS * (int64_t)sizeof(float);
    parallel_for(shape->l * divide_up(shape->m, TILE_ROWS), grain_for(tile_bytes), compute_tile,
                 call);
}

static dcd_code plan_gemv(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_gemv, 0);
}

CPU_KERNEL(gemv, plan_gemv);
