/* Two sinks: one stores the reference's rows, and one measures a result against them. */
#include "tests/reference/walk.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>

static char *place_in(const op_call *call, const ref_row *row) {
    return (char *)call->tensors[row->tensor].data + row->offset;
}

static void store_row(void *after, const ref_row *row) {
    for (int64_t i = 0; row->values && i < row->count; i++)
        ref_set(row->dtype, place_in(after, row), i, row->values[i]);
}

ref_faults ref_store(const op_call *before, const op_call *after) {
    op_call target = *after;
    return ref_run(before, store_row, &target);
}

bool ref_coordinates(const dcd_layout *layout, int64_t offset, char *text, size_t size) {
    int64_t at[DCD_MAX_DIMS] = {0};
    int64_t rest = offset / (int64_t)dcd_dtype_size(layout->dtype);
    bool inside = offset >= 0;
    unsigned done = 0;
    for (;;) { /* from the widest stride down, so that permuted views work too */
        int widest = -1;
        for (int axis = 0; axis < layout->ndim; axis++)
            if (!(done >> axis & 1) && layout->shape[axis] > 1 && layout->strides[axis] > 0 &&
                (widest < 0 || layout->strides[axis] > layout->strides[widest]))
                widest = axis;
        if (widest < 0) break;
        done |= 1U << widest;
        at[widest] = rest / layout->strides[widest];
        rest %= layout->strides[widest];
        inside = inside && at[widest] < layout->shape[widest];
    }
    size_t used = (size_t)snprintf(text, size, "[");
    for (int axis = 0; axis < layout->ndim && used < size; axis++)
        used +=
            (size_t)snprintf(text + used, size - used, "%s%" PRId64, axis ? ", " : "", at[axis]);
    if (used < size) snprintf(text + used, size - used, "]");
    return inside && rest == 0;
}

typedef struct row_error {
    double error;
    int64_t worst, far_off; /* the element furthest off, and how many are well off */
} row_error;

/* A value that is not finite in the row's dtype has to be matched, and stays out of the norm. */
static double difference(dcd_dtype dtype, double got, double wanted) {
    if (isnan(wanted)) return isnan(got) ? 0 : INFINITY;
    if (isfinite(got)) return fabs(got - wanted);
    return got == ref_round(dtype, wanted) ? 0 : INFINITY;
}

static row_error measure(const ref_row *row, const char *result) {
    row_error found = {0};
    double largest = 0;
    double squares = 0;
    double norm = 0;
    for (int64_t i = 0; i < row->count; i++) {
        const double got = ref_get(row->dtype, result, i);
        const double wanted = row->values[i];
        const double off = difference(row->dtype, got, wanted);
        if (off > largest) {
            largest = off;
            found.worst = i;
        }
        found.far_off += off > 8 * row->limit * fabs(wanted);
        squares += off * off;
        if (isfinite(got) && isfinite(wanted)) norm += wanted * wanted;
    }
    const bool relative = !row->absolute && row->limit > 0 && squares > 0;
    found.error = relative ? sqrt(squares / norm) : largest;
    return found;
}

typedef struct comparison {
    const op_call *after;
    ref_sink *also;
    void *context;
    pthread_mutex_t lock; /* guards the rest */
    ref_verdict *verdict;
    ref_row first_wrong;
} comparison;

static void describe(const comparison *c, const ref_row *row, row_error found) {
    const int64_t into = row->dtype == DCD_E2M1 ? found.worst / 2
                                                : found.worst * (int64_t)dcd_dtype_size(row->dtype);
    char where[96];
    ref_coordinates(&c->after->tensors[row->tensor].layout, row->offset + into, where,
                    sizeof where);
    snprintf(c->verdict->detail, sizeof c->verdict->detail,
             "%s%s is %.7g, wanted %.7g; its row's error is %.3g, limit %g, with %" PRId64
             " of %" PRId64 " values well off",
             op_table[c->after->op].tensors[row->tensor].name, where,
             ref_get(row->dtype, place_in(c->after, row), found.worst), row->values[found.worst],
             found.error, row->limit, found.far_off, row->count);
}

static void compare_row(void *context, const ref_row *row) {
    comparison *c = context;
    if (c->also) c->also(c->context, row);
    if (!row->values) return;
    const row_error found = measure(row, place_in(c->after, row));

    pthread_mutex_lock(&c->lock);
    ref_verdict *verdict = c->verdict;
    verdict->rows++;
    verdict->worst[row->tensor] = fmax(verdict->worst[row->tensor], found.error);
    if (!(found.error <= row->limit)) {
        const ref_row *first = &c->first_wrong;
        if (verdict->wrong_rows++ == 0 || row->tensor < first->tensor ||
            (row->tensor == first->tensor && row->offset < first->offset)) {
            c->first_wrong = *row;
            describe(c, row, found);
        }
    }
    pthread_mutex_unlock(&c->lock);
}

bool ref_compare(const op_call *before, const op_call *after, ref_sink *also, void *context,
                 ref_verdict *verdict) {
    *verdict = (ref_verdict){0};
    comparison c = {after, also, context, PTHREAD_MUTEX_INITIALIZER, verdict, {0}};
    verdict->faults = ref_run(before, compare_row, &c);
    return verdict->wrong_rows == 0;
}
