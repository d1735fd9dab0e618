#include "kernels/cpu/attention_requests.h"

#include "kernels/cpu/mla_cache.h"

static void read_length(const attention_requests *all, int32_t request, int64_t pages,
                        kv_range *range) {
    const attention_args *args = all->args;
    const int64_t capacity = pages * args->cache.page_size;
    const int64_t length =
        present(&args->kv_lens) ? read_index(&args->kv_lens, request, 0) : capacity;
    if (length < 0 || length > capacity)
        report_index(all->call, args->number.kv_lens, request, (int32_t)length);
    else
        range->length = length;
}

static bool has_queries(const attention_requests *all, int32_t request) {
    return all->offsets[request + 1] > all->offsets[request];
}

static void read_csr_ranges(const attention_requests *all) {
    const attention_args *args = all->args;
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
        if (!has_queries(all, request)) continue;
        if (begin < 0 || begin > args->index_entries) {
            report_index(all->call, args->number.kv_indptr, request, begin);
        } else if (end < begin || end > args->index_entries) {
            report_index(all->call, args->number.kv_indptr, request + 1, end);
        } else {
            pages_named += end - begin;
            all->ranges[request].first_entry = begin;
            read_length(all, request, end - begin, &all->ranges[request]);
        }
    }
    if (pages_named > (int64_t)MLA_MAX_REUSE * args->index_entries) {
        report_index(all->call, args->number.kv_indptr, fall_position, fall_value);
        memset(all->ranges, 0, args->shape.batch * sizeof *all->ranges);
    }
}

static void read_bounds(const attention_requests *all) {
    const attention_args *args = all->args;
    const attention_shape *shape = &args->shape;
    if (shape->ragged)
        read_token_offsets(all->call, &args->qo_indptr, args->number.qo_indptr, shape->batch,
                           shape->tokens, args->most_queries, all->offsets);
    else
        for (int32_t i = 0; i <= shape->batch; i++) all->offsets[i] = i;

    memset(all->ranges, 0, shape->batch * sizeof *all->ranges);
    if (shape->addressing == KV_CSR) {
        read_csr_ranges(all);
        return;
    }
    for (int32_t request = 0; request < shape->batch; request++) {
        if (shape->addressing == KV_TOPK)
            all->ranges[request].length = args->index_entries;
        else if (has_queries(all, request))
            read_length(all, request, args->index_entries, &all->ranges[request]);
    }
}

bool find_row(const attention_requests *all, int64_t request, int64_t token, int64_t position,
              int64_t *row) {
    const attention_args *args = all->args;
    const paged_cache *cache = &args->cache;
    if (args->shape.addressing == KV_TOPK) {
        const int32_t chosen = read_index(&args->index, token, position);
        *row = chosen < 0 ? NO_ROW : chosen;
        return chosen < cache_rows(cache) ||
               report_index(all->call, args->number.index, token * args->index_entries + position,
                            chosen);
    }
    int64_t entry = all->ranges[request].first_entry + position / cache->page_size;
    int32_t page = (int32_t)entry;
    if (args->shape.addressing == KV_TABLE) {
        page = read_index(&args->index, request, entry);
        entry += request * args->index_entries;
    } else if (present(&args->index)) {
        page = read_index(&args->index, entry, 0);
    }
    *row = (int64_t)page * cache->page_size + position % cache->page_size;
    return (page >= 0 && page < cache->pages) ||
           report_index(all->call, args->number.index, entry, page);
}

int64_t visible_rows(const attention_requests *all, int64_t request, int64_t token) {
    const attention_shape *shape = &all->args->shape;
    const bool masked = shape->causal && shape->addressing != KV_TOPK;
    const int64_t later_queries = all->offsets[request + 1] - 1 - token;
    return all->ranges[request].length - (masked ? later_queries : 0);
}

static bool rows_exist(const attention_requests *all, int32_t request) {
    const bool topk = all->args->shape.addressing == KV_TOPK;
    const int32_t first = all->offsets[request], end = topk ? all->offsets[request + 1] : first + 1;
    const int64_t step = topk ? 1 : all->args->cache.page_size;
    int64_t row;
    for (int32_t token = first; token < end; token++)
        for (int64_t position = 0; position < all->ranges[request].length; position += step)
            if (!find_row(all, request, token, position, &row)) return false;
    return true;
}

uint64_t requests_workspace(const attention_shape *shape) {
    const uint64_t batch = shape->batch;
    return batch * sizeof(kv_range) + (batch + 1 + shape->tokens) * sizeof(int32_t);
}

attention_requests read_requests(const cpu_call *call, const attention_args *args) {
    const int32_t batch = args->shape.batch;
    attention_requests all = {.call = call, .args = args, .ranges = call->workspace};
    all.offsets = (int32_t *)(all.ranges + batch);
    all.owners = all.offsets + batch + 1;
    read_bounds(&all);
    for (int32_t token = 0; token < args->shape.tokens; token++) all.owners[token] = NO_REQUEST;
    for (int32_t request = 0; request < batch; request++) {
        if (!rows_exist(&all, request)) all.ranges[request].length = 0;
        for (int32_t token = all.offsets[request]; token < all.offsets[request + 1]; token++)
            all.owners[token] = request;
    }
    return all;
}
