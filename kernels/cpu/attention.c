/* mla_decode and gqa_decode. An item is one query and a group of its heads that share a KV head. It
 * widens TILE_ROWS cache rows at a time and folds them into a running softmax. A query's rows are
 * never split, so every call is batch invariant. */
#include "kernels/cpu/attention_requests.h"
#include "kernels/cpu/mla_cache.h"

#include <float.h>
#include <stdalign.h>

enum { TILE_ROWS = 8, MOST_HEADS = 16, LEAST_HEADS = 4 };

typedef struct attention_job {
    const attention_args *args;
    attention_requests requests;
    float q_scale;
    int group_heads, groups; /* of one KV head */
} attention_job;

typedef struct head_state {
    alignas(64) float query[MLA_KEY];
    float sum[MLA_VALUE];
    float largest, total; /* the largest score so far, and the sum of exp(score - largest) */
} head_state;

/* GQA's values lie GQA_MAX_COLUMNS after their keys. */
typedef struct widened_rows {
    alignas(64) float of[TILE_ROWS][MLA_KEY];
    int rows;
} widened_rows;

static float read_q_scale(const attention_args *args) {
    if (args->shape.q_dtype == DCD_E4M3) return load_value(args->q_scale.data, DCD_F32);
    if (args->shape.q_fp8 != Q_FP8_ALWAYS) return 1;
    float largest = 0, query[MLA_KEY];
    for (int32_t token = 0; token < args->shape.tokens; token++) {
        for (int head = 0; head < args->shape.heads; head++) {
            load_row(query, address(&args->q, token, head), args->shape.q_dtype, MLA_KEY);
            largest = fmaxf(largest, largest_magnitude(query, MLA_KEY));
        }
    }
    return fp8_scale(largest);
}

static void begin_head(const attention_job *job, int64_t token, int head, head_state *state) {
    const attention_shape *shape = &job->args->shape;
    const char *query = address(&job->args->q, token, head);
    *state = (head_state){.largest = -FLT_MAX};
    if (shape->q_dtype == DCD_E4M3) {
        load_e4m3(state->query, query, job->q_scale, MLA_KEY);
        return;
    }
    load_row(state->query, query, shape->q_dtype, shape->key_columns);
    if (shape->q_fp8 == Q_FP8_ALWAYS) {
        char quantised[MLA_KEY];
        store_e4m3(quantised, state->query, job->q_scale, MLA_KEY);
        load_e4m3(state->query, quantised, job->q_scale, MLA_KEY);
    }
}

static void fold_tile(const attention_args *args, const widened_rows *tile, head_state *state) {
    const int rows = tile->rows;
    float weights[TILE_ROWS], largest = state->largest;
    for (int i = 0; i < rows; i++) {
        float score = args->sm_scale * row_dot(state->query, tile->of[i], args->shape.key_columns);
        if (args->shape.capped) score = args->logit_cap * tanhf(score / args->logit_cap);
        if (score > largest) largest = score;
        weights[i] = score;
    }
    float added = 0;
    for (int i = 0; i < rows; i++) {
        weights[i] = expf(weights[i] - largest);
        added += weights[i];
    }
    const float keep = expf(state->largest - largest);
    state->largest = largest;
    state->total = keep * state->total + added;
    blend_rows(state->sum, args->shape.value_columns, keep, weights,
               tile->of[0] + (args->values ? GQA_MAX_COLUMNS : 0), rows, MLA_KEY);
}

static void finish_head(const attention_args *args, int64_t token, int head, head_state *state) {
    const int columns = args->shape.value_columns;
    for (int i = 0; state->total != 0 && i < columns; i++) state->sum[i] /= state->total;
    if (state->total != 0 && present(&args->gate)) {
        float gate[GQA_MAX_COLUMNS];
        load_row(gate, address(&args->gate, token, head), DCD_BF16, columns);
        for (int i = 0; i < columns; i++) state->sum[i] *= sigmoid(gate[i]);
    }
    store_row(address(&args->out, token, head), state->sum, args->out.dtype, columns);
    if (present(&args->lse))
        *(float *)address(&args->lse, token, head) = state->largest + logf(state->total);
}

static void widen_row(const attention_args *args, int64_t row, int kv_head, float *widened) {
    const paged_cache *cache = &args->cache;
    const int columns = args->shape.key_columns;
    if (!args->values) {
        load_cache_row(widened, cache, args->shape.format, row);
        return;
    }
    const char *key = cache_row_at(cache, &cache->kv, row) + kv_head * cache->kv.stride[2];
    const char *value = args->values + (key - cache->kv.data);
    if (args->shape.format == KV_FP8) {
        load_e4m3(widened, key, load_value(cache->scale.data, DCD_F32), columns);
        load_e4m3(widened + GQA_MAX_COLUMNS, value, *args->value_scale, columns);
    } else {
        load_row(widened, key, DCD_BF16, columns);
        load_row(widened + GQA_MAX_COLUMNS, value, DCD_BF16, columns);
    }
}

static void attend(const void *context, int64_t item) {
    const attention_job *job = context;
    const attention_args *args = job->args;
    const int64_t token = item / job->groups / args->shape.kv_heads;
    const int kv_head = (int)(item / job->groups % args->shape.kv_heads);
    const int skipped = (int)(item % job->groups) * job->group_heads;
    const int first_head = kv_head * args->shape.heads + skipped;
    const int heads = MIN(job->group_heads, args->shape.heads - skipped);
    head_state states[MOST_HEADS];
    for (int i = 0; i < heads; i++) begin_head(job, token, first_head + i, &states[i]);

    const int32_t request = job->requests.owners[token];
    const int64_t visible =
        request == NO_REQUEST ? 0 : visible_rows(&job->requests, request, token);
    widened_rows tile;
    for (int64_t position = 0, row; position < visible;) {
        for (tile.rows = 0; position < visible && tile.rows < TILE_ROWS; position++)
            if (find_row(&job->requests, request, token, position, &row) && row != NO_ROW)
                widen_row(args, row, kv_head, tile.of[tile.rows++]);
        for (int i = 0; i < heads; i++) fold_tile(args, &tile, &states[i]);
    }
    for (int i = 0; i < heads; i++) finish_head(args, token, first_head + i, &states[i]);
}

/* Every group widens the cache anew, so groups shrink only to give each processor one. */
static int choose_group_heads(const attention_shape *shape) {
    const int64_t queries = (int64_t)shape->tokens * shape->kv_heads;
    const int processors = processor_count();
    int heads = MOST_HEADS;
    while (heads > LEAST_HEADS && queries * divide_up(shape->heads, heads) < processors) heads /= 2;
    return heads;
}

/* The two ops have the same args and the same shape. */
static void run_attention(const cpu_call *call) {
    const attention_args *args = &call->args.mla_decode;
    const attention_shape *shape = &args->shape;
    attention_job job = {args, read_requests(call, args), read_q_scale(args),
                         choose_group_heads(shape), 0};
    job.groups = (int)divide_up(shape->heads, job.group_heads);
    parallel_for((int64_t)shape->tokens * shape->kv_heads * job.groups, 1, attend, &job);
}

static dcd_code plan_attention(const device_info *device, const op_shape *shape, op_plan *plan,
                               dcd_error *error) {
    (void)device, (void)error;
    return cpu_plan(plan, run_attention, requests_workspace(&shape->mla_decode));
}

CPU_KERNEL(mla_decode, plan_attention);
CPU_KERNEL(gqa_decode, plan_attention);
