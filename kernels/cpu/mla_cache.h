/* One row of an MLA cache, in any format, to and from its MLA_KEY values. */
#ifndef DECODED_KERNELS_CPU_MLA_CACHE_H
#define DECODED_KERNELS_CPU_MLA_CACHE_H

#include "kernels/cpu/kernel.h"

/* `row` is page * page_size + offset, and lies inside the cache. */
void load_cache_row(float *values, const paged_cache *cache, kv_format format, int64_t row);
void store_cache_row(const paged_cache *cache, kv_format format, int64_t row, const float *values);

static inline int64_t cache_rows(const paged_cache *cache) {
    return (int64_t)cache->pages * cache->page_size;
}

/* In the cache's `kv`, or in its scales. */
static inline char *cache_row_at(const paged_cache *cache, const operand *tensor, int64_t row) {
    return address(tensor, row / cache->page_size, row % cache->page_size);
}

/* The token's slot. It is negative if the token has none, or a bad one, which this reports. */
static inline int32_t read_slot(const cpu_call *call, const operand *slots, int tensor,
                                int64_t token, const paged_cache *cache) {
    const int32_t slot = read_index(slots, token, 0);
    return slot < cache_rows(cache) || report_index(call, tensor, token, slot) ? slot : -1;
}

#endif
