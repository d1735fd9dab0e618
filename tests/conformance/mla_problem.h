/* Builds MLA caches and mla_decode calls from a short description. Pages are shuffled, page 0 is
 * never used, and every row that no request owns is NaN. */
#ifndef DECODED_TESTS_MLA_PROBLEM_H
#define DECODED_TESTS_MLA_PROBLEM_H

#include "tests/conformance/trial.h"

#define FORMAT_COUNT (KV_FP8_DS + 1)
extern const char *const FORMAT_NAMES[FORMAT_COUNT];

typedef enum mla_way {
    TABLE,
    CSR,
    TOPK,
    CSR_FULL_PAGES, /* no kv_lens: lengths are rounded up */
    CSR_RANGE,      /* no kv_indices */
    WAY_COUNT
} mla_way;
extern const char *const WAY_NAMES[WAY_COUNT];

typedef struct numbers {
    const int32_t *values;
    int count;
} numbers;
#define LIST(...) ((numbers){(const int32_t[]){__VA_ARGS__}, COUNT_OF(((int32_t[]){__VA_ARGS__}))})

typedef struct mla_problem {
    kv_format format;
    mla_way way;
    dcd_dtype q;     /* default: f16 for an f16 cache, else bf16 */
    int heads;       /* default 16 */
    int page_size;   /* default 64 */
    numbers lengths; /* of each request */
    numbers queries; /* of each request, repeated as needed; default: no qo_indptr */
    int unowned;     /* queries before the first request, and again after the last */
    bool far;        /* the pages lie around 2^31 and 2^32 bytes into a sparse cache */
    bool own_choice; /* num_splits is left at 0 */
} mla_problem;

typedef struct cache_tensors {
    op_tensor kv, scale;
} cache_tensors;

/* All NaN, but for an fp8 cache's scale. A far one has no page until `open_page`. */
cache_tensors new_cache(trial *t, kv_format format, int64_t pages, int page_size, bool far);
cache_tensors open_page(trial *t, cache_tensors cache, int64_t page);
void fill_cache(trial *t, kv_format format, cache_tensors cache);
/* The `index`th page of a far cache that is worth using; FAR_PAGES - 1 is its last. */
enum { FAR_PAGES = 8 };
int32_t far_page(kv_format format, int page_size, int index);

/* Bytes `first` onward of each row of a cache, as `count` values of another type. */
op_tensor field(op_tensor bytes, int first, dcd_dtype dtype, int count);

op_call build_mla(trial *t, mla_problem problem);
void check_mla(trial *t, mla_problem problem);

#endif
