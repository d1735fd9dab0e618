/* experts. A pair is one token's pick of one expert. The pairs are sorted by expert and cut into
 * batches of one tile's tokens. A first loop gives each pair its SwiGLU row. In a second, an item
 * is some columns of `out`, and adds up the experts in the order of their numbers. */
#include "kernels/cpu/tile.h"

typedef struct batch {
    int32_t expert, first, count;
} batch;

typedef struct work {
    const experts_args *args;
    float *inner;          /* [pairs in sorted order, F] */
    float *totals;         /* [T, D] */
    int32_t *ids, *sorted; /* [pairs] */
    batch *batches;
    int32_t batch_count;
} work;

static int64_t pairs_of(const experts_shape *shape) {
    return (int64_t)shape->tokens * shape->picks;
}

static void sort_pairs(const cpu_call *call, work *w) {
    const experts_shape *shape = &w->args->shape;
    int32_t places[EXPERTS_MAX];
    memset(places, 0, shape->experts * sizeof *places);
    for (int32_t pair = 0; pair < pairs_of(shape); pair++) {
        const int32_t pick = pair % shape->picks;
        int32_t id =
            shape->routed ? read_index(&w->args->expert_ids, pair / shape->picks, pick) : pick;
        if (id >= shape->experts) {
            report_index(call, EXPERTS_IDS, pair, id);
            id = -1;
        }
        w->ids[pair] = id;
        if (id >= 0) places[id]++;
    }
    for (int32_t expert = 0, first = 0; expert < shape->experts; expert++) {
        const int32_t count = places[expert];
        for (int32_t i = 0; i < count; i += TILE_TOKENS)
            w->batches[w->batch_count++] = (batch){expert, first + i, MIN(TILE_TOKENS, count - i)};
        places[expert] = first;
        first += count;
    }
    for (int32_t pair = 0; pair < pairs_of(shape); pair++)
        if (w->ids[pair] >= 0) w->sorted[places[w->ids[pair]]++] = pair;
}

static void compute_up(const void *context, int64_t item) {
    const work *w = context;
    const experts_args *args = w->args;
    const experts_shape *shape = &args->shape;
    const int64_t tiles = divide_up(shape->width, TILE_ROWS);
    const batch *b = &w->batches[item / tiles];
    const product p = {
        .w = {entry_of(&args->w_up, b->expert), entry_of(&args->w_up_scale, b->expert),
              shape->up_dtype, shape->up_scale_rows, false},
        .x = {.values = args->x, .dtype = DCD_BF16},
        .k = shape->hidden,
        .alpha = entry_of(&args->up_alpha, b->expert),
        .norm_weight = args->norm_weight,
        .norm_eps = args->norm_eps,
        .norm_offset = args->norm_offset,
        .up_rows = shape->width,
    };
    tile out;
    out.first_row = (int32_t)(item % tiles * TILE_ROWS);
    out.rows = MIN(TILE_ROWS, shape->width - out.first_row);
    out.tokens = b->count;
    for (int t = 0; t < b->count; t++) out.x_rows[t] = w->sorted[b->first + t] / shape->picks;
    multiply_tile(&p, &out);
    for (int64_t t = 0; t < b->count; t++)
        memcpy(w->inner + (b->first + t) * shape->width + out.first_row, out.sums[t],
               out.rows * sizeof(float));
}

static void add_down(const work *w, const batch *b, tile *out) {
    const experts_args *args = w->args;
    const experts_shape *shape = &args->shape;
    const product p = {
        .w = {entry_of(&args->w_down, b->expert), entry_of(&args->w_down_scale, b->expert),
              shape->down_dtype, shape->down_scale_rows, false},
        .x = {.values = {(char *)w->inner, {shape->width * (int64_t)sizeof(float)}, DCD_F32},
              .dtype = DCD_F32},
        .k = shape->width,
        .alpha = entry_of(&args->down_alpha, b->expert),
    };
    out->tokens = b->count;
    for (int t = 0; t < b->count; t++) out->x_rows[t] = b->first + t;
    multiply_tile(&p, out);
    for (int t = 0; t < b->count; t++) {
        const int32_t pair = w->sorted[b->first + t];
        const int64_t token = pair / shape->picks;
        const operand *weights = &args->expert_weights;
        const float weight = present(weights)
                                 ? load_value(address(weights, token, pair % shape->picks), DCD_F32)
                                 : 1;
        float *total = w->totals + token * shape->hidden + out->first_row;
        for (int i = 0; i < out->rows; i++) total[i] += weight * out->sums[t][i];
    }
}

static void compute_down(const void *context, int64_t item) {
    const work *w = context;
    const experts_args *args = w->args;
    const experts_shape *shape = &args->shape;
    tile out;
    out.first_row = (int32_t)(item * TILE_ROWS);
    out.rows = MIN(TILE_ROWS, shape->hidden - out.first_row);
    float *totals = w->totals + out.first_row;
    for (int64_t token = 0; token < shape->tokens; token++)
        memset(totals + token * shape->hidden, 0, out.rows * sizeof *totals);
    for (int32_t i = 0; i < w->batch_count; i++) add_down(w, &w->batches[i], &out);
    for (int64_t token = 0; token < shape->tokens; token++) {
        float *total = totals + token * shape->hidden;
        if (present(&args->residual))
            add_row(total, address(&args->residual, token, out.first_row), DCD_BF16, out.rows);
        store_row(address(&args->out, token, out.first_row), total, DCD_BF16, out.rows);
    }
}

static void run_experts(const cpu_call *call) {
    const experts_shape *shape = &call->args.experts.shape;
    work w = {.args = &call->args.experts, .inner = call->workspace};
    w.totals = w.inner + pairs_of(shape) * shape->width;
    w.ids = (int32_t *)(w.totals + (int64_t)shape->tokens * shape->hidden);
    w.sorted = w.ids + pairs_of(shape);
    w.batches = (batch *)(w.sorted + pairs_of(shape));
    sort_pairs(call, &w);
    parallel_for(w.batch_count * divide_up(shape->width, TILE_ROWS),
                 grain_for((int64_t)shape->hidden * TILE_ROWS * 4), compute_up, &w);
    parallel_for(divide_up(shape->hidden, TILE_ROWS),
                 grain_for(pairs_of(shape) * shape->width * TILE_ROWS * 2), compute_down, &w);
}

static dcd_code plan_experts(const device_info *device, const op_shape *all, op_plan *plan,
                             dcd_error *error) {
    (void)device, (void)error;
    const experts_shape *shape = &all->experts;
    const uint64_t pair_bytes = shape->width * sizeof(float) + 2 * sizeof(int32_t) + sizeof(batch);
    return cpu_plan(plan, run_experts,
                    pairs_of(shape) * pair_bytes + sizeof(float) * shape->tokens * shape->hidden);
}

CPU_KERNEL(experts, plan_experts);
