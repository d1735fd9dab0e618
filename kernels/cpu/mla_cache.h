/* One row of an MLA cache, in any format, to and from its MLA_KEY values. */
#ifndef DECODED_KERNELS_CPU_MLA_CACHE_H
#define DECODED_KERNELS_CPU_MLA_CACHE_H

#include "proto/ops/args.h"

/* `row` is page * page_size + offset, and lies inside the cache. */
void load_cache_row(float *values, const mla_cache *cache, kv_format format, int64_t row);
void store_cache_row(const mla_cache *cache, kv_format format, int64_t row, const float *values);

static inline int64_t cache_rows(const mla_cache *cache) {
    return (int64_t)cache->pages * cache->page_size;
}

#endif
