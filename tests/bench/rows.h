/* The benchmark's rows: a name, the sizes of one call, and a target. */
#ifndef DECODED_BENCH_ROWS_H
#define DECODED_BENCH_ROWS_H

#include "proto/ops/ops.h"

typedef enum mla_mode { MLA_PAGED, MLA_TOPK, MLA_INVARIANT } mla_mode;

/* `length` counts the queries' own tokens. With top-k it is k, of a cache that has no other rows.
 */
typedef struct mla_sizes {
    kv_format format;
    int batch, length, heads, queries;
    bool ragged; /* only the first request has `length`; the others are short */
    mla_mode mode;
} mla_sizes;

typedef struct gqa_sizes {
    kv_format format;
    int heads, kv_heads, columns, batch, length, queries;
} gqa_sizes;

typedef struct gemv_sizes {
    dcd_dtype w_dtype, x_dtype;
    int m, k, l, tokens;
    int experts; /* `l` of them are chosen for one shared x; 0: no routing */
} gemv_sizes;

typedef struct experts_sizes {
    dcd_dtype w_dtype;
    int experts, hidden, width, picks, tokens;
} experts_sizes;

typedef struct gdn_sizes {
    dcd_dtype state_dtype;
    int tokens, batch;
    bool logs, convolves;
} gdn_sizes;

typedef struct sample_sizes {
    int batch;
    float settings[SAMPLE_SETTING_COUNT];
} sample_sizes;

/* At most `factor` times the floor, plus `us`. */
typedef struct target {
    double factor, us;
} target;

typedef struct bench_row {
    const char *name; /* first, where peers.py reads it */
    const struct family *family;
    target target;
    union {
        mla_sizes mla;
        gqa_sizes gqa;
        gemv_sizes gemv;
        experts_sizes experts;
        gdn_sizes gdn;
        sample_sizes sample;
    };
} bench_row;

extern const struct family mla_family, gqa_family, gemv_family, gdn_family;
extern const struct family experts_family, gdn_forms_family, sample_family;

/* NULL past the end. */
const bench_row *bench_row_at(int index);
/* A pattern is a row's whole name, a shell pattern for whole names, or else any part of a name. */
bool bench_row_matches(const bench_row *row, const char *pattern);

#endif
