/* What the cases of gqa_decode and gqa_append share. */
#ifndef DECODED_TESTS_GQA_PROBLEM_H
#define DECODED_TESTS_GQA_PROBLEM_H

#include "tests/conformance/mla_problem.h"

#include <stdio.h>

enum { GQA_FORMATS = 6, GQA_FP8_DEVIATION = 100 };

typedef struct gqa_sizes {
    bool fp8;
    int columns, heads, kv_heads, page_size;
    bool heads_first; /* in a page's memory */
} gqa_sizes;

/* Each size of head in each format, with the heads of a real model. */
static inline gqa_sizes gqa_format(int number) {
    static const int models[][3] = {{64, 9, 3}, {128, 12, 2}, {256, 16, 2}};
    const int *model = models[number % 3];
    return (gqa_sizes){number >= 3, model[0], model[1], model[2], 64, false};
}

typedef struct gqa_name {
    char text[64];
} gqa_name;

static inline gqa_name name_gqa(const char *op, gqa_sizes sizes) {
    gqa_name name;
    snprintf(name.text, sizeof name.text, "%s/%s/d%d/h%d_%d", op, sizes.fp8 ? "fp8" : "bf16",
             sizes.columns, sizes.heads, sizes.kv_heads);
    return name;
}

/* Sets the four tensors of GQA_CACHE_TENSORS. The caches are all NaN. */
static inline void add_gqa_caches(trial *t, gqa_sizes sizes, int pages, op_tensor *tensors) {
    const dcd_dtype dtype = sizes.fp8 ? DCD_E4M3 : DCD_BF16;
    for (int i = 0; i < 2; i++) {
        if (sizes.fp8) tensors[2 + i] = scalar(t, (i ? 0.3 : 1.1) / GQA_FP8_DEVIATION);
        if (!sizes.heads_first) {
            tensors[i] =
                blank(t, dtype, SHAPE(pages, sizes.page_size, sizes.kv_heads, sizes.columns));
            continue;
        }
        const op_tensor stored =
            blank(t, dtype, SHAPE(pages, sizes.kv_heads, sizes.page_size, sizes.columns));
        tensors[i] = stored;
        for (int axis = 1; axis <= 2; axis++) {
            tensors[i].layout.shape[axis] = stored.layout.shape[3 - axis];
            tensors[i].layout.strides[axis] = stored.layout.strides[3 - axis];
        }
    }
}

#endif
