/* What the reference's ops share: views of tensors, threads, and handing rows to the sink. */
#ifndef DECODED_TESTS_WALK_H
#define DECODED_TESTS_WALK_H

#include "tests/reference/numbers.h"
#include "tests/reference/reference.h"

/* A second copy for AVX2. It has no fused multiply-adds, so both copies give the same bits. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE_LOOPS __attribute__((target_clones("avx2", "default")))
#else
#define WIDE_LOOPS
#endif

typedef struct walk {
    const op_call *call;
    ref_sink *sink;
    void *context;
    ref_faults faults;
} walk;

/* A tensor with leading axes of 1 added up to a given rank. Axes of 1 broadcast. */
typedef struct view {
    int tensor;
    const char *data;
    dcd_dtype dtype;                                   /* DCD_NO_DTYPE: absent */
    int64_t shape[DCD_MAX_DIMS], stride[DCD_MAX_DIMS]; /* strides in bytes */
} view;

view view_of(const walk *w, int tensor, int rank);

static inline const char *view_at(const view *v, int64_t i, int64_t j, int64_t k) {
    return v->data + i * v->stride[0] + j * v->stride[1] + k * v->stride[2];
}

static inline double view_get(const view *v, int64_t i, int64_t j) {
    return ref_get(v->dtype, view_at(v, i, j, 0), 0);
}

static inline int64_t view_index(const view *v, int64_t i, int64_t j) {
    return *(const int32_t *)view_at(v, i, j, 0);
}

/* A row that starts at `place` in `v`, with the contract's limit for a result of `v`'s dtype. */
ref_row row_in(const view *v, const char *place, int64_t count, const double *values);
/* A row that must hold exactly these values of `dtype`. */
void emit_exact(const walk *w, const view *v, const char *place, dcd_dtype dtype, int64_t count,
                const double *values);

static inline void emit(const walk *w, ref_row row) { w->sink(w->context, &row); }

static inline void blame(walk *w, int tensor) { w->faults |= 1U << tensor; }

/* Whether `indptr` starts at 0 or more, stays within `total` and rises by 0 to `most` each time. */
bool is_partition(const view *indptr, int64_t total, int64_t most);

/* Calls `task` for each unit, on as many threads as `cost` (the multiplications of all
 * units together) is worth. */
typedef void unit_task(const void *shared, int64_t unit);
void for_units(int64_t units, double cost, unit_task *task, const void *shared);

/* Zeroed; aborts when memory runs out. */
void *allocate(int64_t count, size_t size);
double dot(const double *a, const double *b, int64_t count);
/* NaN takes no part. */
float ref_largest(const double *values, int64_t count);
/* Divides and rounds in place, saturating. */
void ref_quantize(double *values, int64_t count, float scale, dcd_dtype dtype);
/* The scale that quantize_fp8 gives this tensor. */
float fp8_scale_of(const op_tensor *x);

/* Each family's reference. Weak, so that an op can be declared before its walk is written. */
#define OP(constant, name, family, help) void walk_##family(walk *w) __attribute__((weak));
#include "proto/ops/list.def"
#undef OP

#endif
