/* mla_decode. The offsets and lengths are checked first and kept in the workspace. An item is then
 * one request and a group of its heads: for each query it widens TILE_ROWS cache rows at a time and
 * folds them into a running softmax.
 *
 * Pages and top-k rows are checked as they are used. Every item of a request meets the same bad one
 * and clears its own heads. A request is never split, so every call is batch invariant. */
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/mla_cache.h"

#include <float.h>
#include <stdalign.h>

enum { TILE_ROWS = 8, MOST_HEADS = 16, LEAST_HEADS = 4, NO_ROW = -1 };

/* An offender has a length of 0, which gives the outputs that it must have. */
typedef struct kv_range {
    int64_t first_entry; /* CSR only */
    int64_t length;      /* in rows; in entries for top-k */
} kv_range;

typedef struct mla_job {
    const cpu_call *call;
    const mla_decode_args *args;
    kv_range *ranges; /* [B] */
    int32_t *offsets; /* [B + 1] */
    float q_scale;
    int group_heads, groups;
} mla_job;

typedef struct head_state {
    alignas(64) float query[MLA_KEY];
    float sum[MLA_VALUE];
    float largest, total; /* the largest score so far, and the sum of exp(score - largest) */
} head_state;

/* ---- Which rows a request sees ---- */

static void read_length(const mla_job *job, int32_t request, int64_t pages, kv_range *range) {
    const mla_decode_args *args = job->args;
    const int64_t capacity = pages * args->cache.page_size;
    const int64_t length =
        present(&args->kv_lens) ? read_index(&args->kv_lens, request, 0) : capacity;
    if (length < 0 || length > capacity)
        report_index(job->call, MLA_KV_LENS, request, (int32_t)length);
    else
        range->length = length;
}

static bool has_queries(const mla_job *job, int32_t request) {
    return job->offsets[request + 1] > job->offsets[request];
}

static void read_csr_ranges(const mla_job *job) {
    const mla_decode_args *args = job->args;
    int64_t pages_named = 0;
    int32_t fall_position = 0, fall_value = 0;
    int32_t end = read_index(&args->kv_indptr, 0, 0);
    for (int32_t request = 0; request < args->shape.batch; request++) {
        const int32_t begin = end;
        end = read_index(&args->kv_indptr, request + 1, 0);
        if (end < begin) {
            fall_position = request + 1;
            fall_value = end;
        }
        if (!has_queries(job, request)) continue;
        if (begin < 0 || begin > args->index_entries) {
            report_index(job->call, MLA_KV_INDPTR, request, begin);
        } else if (end < begin || end > args->index_entries) {
            report_index(job->call, MLA_KV_INDPTR, request + 1, end);
        } else {
            pages_named += end - begin;
            job->ranges[request].first_entry = begin;
            read_length(job, request, end - begin, &job->ranges[request]);
        }
    }
    if (pages_named > (int64_t)MLA_MAX_REUSE * args->index_entries) {
        report_index(job->call, MLA_KV_INDPTR, fall_position, fall_value);
        memset(job->ranges, 0, args->shape.batch * sizeof *job->ranges);
    }
}

static void read_requests(const mla_job *job) {
    const mla_decode_args *args = job->args;
    const mla_decode_shape *shape = &args->shape;
    if (shape->ragged)
        read_token_offsets(job->call, &args->qo_indptr, MLA_QO_INDPTR, shape->batch, shape->tokens,
                           MAX_REQUEST_TOKENS, job->offsets);
    else
        for (int32_t i = 0; i <= shape->batch; i++) job->offsets[i] = i;

    memset(job->ranges, 0, shape->batch * sizeof *job->ranges);
    if (shape->addressing == KV_CSR) {
        read_csr_ranges(job);
        return;
    }
    for (int32_t request = 0; request < shape->batch; request++) {
        if (shape->addressing == KV_TOPK)
            job->ranges[request].length = args->index_entries;
        else if (has_queries(job, request))
            read_length(job, request, args->index_entries, &job->ranges[request]);
    }
}

/* The cache row at `position` of what the query sees, or NO_ROW. False for a bad index. */
static bool find_row(const mla_job *job, int64_t request, int64_t token, int64_t position,
                     int64_t *row) {
    const mla_decode_args *args = job->args;
    const mla_cache *cache = &args->cache;
    if (args->shape.addressing == KV_TOPK) {
        const int32_t chosen = read_index(&args->index, token, position);
        *row = chosen < 0 ? NO_ROW : chosen;
        return chosen < cache_rows(cache) ||
               report_index(job->call, MLA_TOPK_INDICES, token * args->index_entries + position,
                            chosen);
    }
    int64_t entry = job->ranges[request].first_entry + position / cache->page_size;
    int32_t page = (int32_t)entry;
    int tensor = MLA_KV_INDICES;
    if (args->shape.addressing == KV_TABLE) {
        page = read_index(&args->index, request, entry);
        entry += request * args->index_entries;
        tensor = MLA_BLOCK_TABLE;
    } else if (present(&args->index)) {
        page = read_index(&args->index, entry, 0);
    }
    *row = (int64_t)page * cache->page_size + position % cache->page_size;
    return (page >= 0 && page < cache->pages) || report_index(job->call, tensor, entry, page);
}

static int64_t visible_rows(const mla_job *job, int64_t request, int64_t token) {
    const mla_decode_shape *shape = &job->args->shape;
    const bool masked = shape->causal && shape->addressing != KV_TOPK;
    const int64_t later_queries = job->offsets[request + 1] - 1 - token;
    return job->ranges[request].length - (masked ? later_queries : 0);
}

/* ---- Attention ---- */

static float read_q_scale(const mla_decode_args *args) {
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

static void begin_head(const mla_job *job, int64_t token, int head, head_state *state) {
    const mla_decode_shape *shape = &job->args->shape;
    const char *query = address(&job->args->q, token, head);
    *state = (head_state){.largest = -FLT_MAX};
    if (shape->q_dtype == DCD_E4M3) {
        load_e4m3(state->query, query, job->q_scale, MLA_KEY);
        return;
    }
    load_row(state->query, query, shape->q_dtype, MLA_KEY);
    if (shape->q_fp8 == Q_FP8_ALWAYS) {
        char quantised[MLA_KEY];
        store_e4m3(quantised, state->query, job->q_scale, MLA_KEY);
        load_e4m3(state->query, quantised, job->q_scale, MLA_KEY);
    }
}

static void fold_tile(const mla_decode_args *args, const float *keys, int rows, head_state *state) {
    float weights[TILE_ROWS], largest = state->largest;
    for (ptrdiff_t i = 0; i < rows; i++) {
        float score = args->sm_scale * row_dot(state->query, keys + i * MLA_KEY, MLA_KEY);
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
    blend_rows(state->sum, MLA_VALUE, keep, weights, keys, rows, MLA_KEY);
}

static void store_lse(const mla_decode_args *args, int64_t token, int head, float lse) {
    if (present(&args->lse)) *(float *)address(&args->lse, token, head) = lse;
}

static void clear_outputs(const mla_decode_args *args, int64_t first_token, int64_t end_token,
                          int first_head, int heads) {
    for (int64_t token = first_token; token < end_token; token++) {
        for (int head = first_head; head < first_head + heads; head++) {
            memset(address(&args->out, token, head), 0, sizeof(uint16_t[MLA_VALUE]));
            store_lse(args, token, head, -INFINITY);
        }
    }
}

static void finish_head(const mla_decode_args *args, int64_t token, int head, head_state *state) {
    if (state->total == 0) {
        clear_outputs(args, token, token + 1, head, 1);
        return;
    }
    for (int i = 0; i < MLA_VALUE; i++) state->sum[i] /= state->total;
    store_row(address(&args->out, token, head), state->sum, args->out.dtype, MLA_VALUE);
    store_lse(args, token, head, state->largest + logf(state->total));
}

/* False for a bad index. */
static bool attend_query(const mla_job *job, int64_t request, int64_t token, int first_head,
                         int heads) {
    const mla_decode_args *args = job->args;
    head_state states[MOST_HEADS];
    for (int i = 0; i < heads; i++) begin_head(job, token, first_head + i, &states[i]);

    alignas(64) float keys[TILE_ROWS * MLA_KEY];
    const int64_t visible = visible_rows(job, request, token);
    for (int64_t position = 0; position < visible;) {
        ptrdiff_t rows = 0;
        for (; position < visible && rows < TILE_ROWS; position++) {
            int64_t row;
            if (!find_row(job, request, token, position, &row)) return false;
            if (row == NO_ROW) continue;
            load_cache_row(keys + rows * MLA_KEY, &args->cache, args->shape.format, row);
            rows++;
        }
        for (int i = 0; i < heads; i++) fold_tile(args, keys, (int)rows, &states[i]);
    }

    for (int i = 0; i < heads; i++) finish_head(args, token, first_head + i, &states[i]);
    return true;
}

static void attend_request(const void *context, int64_t item) {
    const mla_job *job = context;
    const int64_t request = item / job->groups;
    const int first_head = (int)(item % job->groups) * job->group_heads;
    const int heads = MIN(job->group_heads, job->args->shape.heads - first_head);
    const int32_t first = job->offsets[request], end = job->offsets[request + 1];
    for (int32_t token = first; token < end; token++) {
        if (!attend_query(job, request, token, first_head, heads)) {
            clear_outputs(job->args, first, end, first_head, heads);
            return;
        }
    }
}

/* Every group widens the cache anew, so groups shrink only to give each processor one. */
static int choose_group_heads(const mla_decode_shape *shape) {
    const int processors = processor_count();
    int heads = MOST_HEADS;
    while (heads > LEAST_HEADS && shape->batch * divide_up(shape->heads, heads) < processors)
        heads /= 2;
    return heads;
}

static void run_decode(const cpu_call *call) {
    const mla_decode_args *args = &call->args.mla_decode;
    const mla_decode_shape *shape = &args->shape;
    mla_job job = {.call = call, .args = args, .ranges = call->workspace};
    job.offsets = (int32_t *)(job.ranges + shape->batch);
    job.q_scale = read_q_scale(args);
    job.group_heads = choose_group_heads(shape);
    job.groups = (int)divide_up(shape->heads, job.group_heads);

    read_requests(&job);
    clear_outputs(args, 0, job.offsets[0], 0, shape->heads);
    clear_outputs(args, job.offsets[shape->batch], shape->tokens, 0, shape->heads);
    parallel_for((int64_t)shape->batch * job.groups, 1, attend_request, &job);
}

static dcd_code plan_decode(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)error;
    const size_t batch = shape->mla_decode.batch;
    return cpu_plan(plan, run_decode, batch * sizeof(kv_range) + (batch + 1) * sizeof(int32_t));
}

CPU_KERNEL(mla_decode, plan_decode);
