/* The helpers of walk.h, and the way from an op to its walk. */
#include "tests/reference/walk.h"

#include <err.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_THREADS = 32, COST_WORTH_A_THREAD = 2000000 };

view view_of(const walk *w, int tensor, int rank) {
    const op_tensor *source = &w->call->tensors[tensor];
    const dcd_layout *layout = &source->layout;
    view v = {.tensor = tensor, .data = source->data, .dtype = layout->dtype};
    for (int axis = 0; axis < rank && v.dtype; axis++) {
        const int from = axis - (rank - layout->ndim);
        v.shape[axis] = from < 0 ? 1 : layout->shape[from];
        if (v.shape[axis] > 1)
            v.stride[axis] = layout->strides[from] * (int64_t)dcd_dtype_size(v.dtype);
    }
    return v;
}

ref_row row_in(const view *v, const char *place, int64_t count, const double *values) {
    const double limit = v->dtype == DCD_BF16 ? 5e-3 : v->dtype == DCD_F16 ? 1e-3 : 1e-4;
    return (ref_row){v->tensor, place - v->data, count, v->dtype, values, limit, false};
}

void emit_exact(const walk *w, const view *v, const char *place, dcd_dtype dtype, int64_t count,
                const double *values) {
    emit(w, (ref_row){v->tensor, place - v->data, count, dtype, values, 0, false});
}

bool is_partition(const view *indptr, int64_t total, int64_t most) {
    for (int64_t i = 0; i < indptr->shape[0]; i++) {
        const int64_t entry = view_index(indptr, i, 0);
        const int64_t step = i == 0 ? 0 : entry - view_index(indptr, i - 1, 0);
        if (entry < 0 || entry > total || step < 0 || step > most) return false;
    }
    return true;
}

typedef struct unit_queue {
    int64_t units;
    unit_task *task;
    const void *shared;
    _Atomic int64_t next;
} unit_queue;

static void *drain(void *argument) {
    unit_queue *queue = argument;
    for (int64_t i = queue->next++; i < queue->units; i = queue->next++)
        queue->task(queue->shared, i);
    return NULL;
}

void for_units(int64_t units, double cost, unit_task *task, const void *shared) {
    unit_queue queue = {units, task, shared, 0};
    pthread_t threads[MAX_THREADS];
    int started = 0;
    while (started < MAX_THREADS && started + 1 < units &&
           (started + 1.0) * COST_WORTH_A_THREAD < cost &&
           started + 1 < sysconf(_SC_NPROCESSORS_ONLN) &&
           pthread_create(&threads[started], NULL, drain, &queue) == 0)
        started++;
    drain(&queue);
    while (started > 0) pthread_join(threads[--started], NULL);
}

void *allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory) abort();
    return memory;
}

WIDE_LOOPS double dot(const double *a, const double *b, int64_t count) {
    enum { LANES = 8 }; /* independent sums, which the compiler may keep in vectors */
    double lanes[LANES] = {0};
    double sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

ref_faults ref_run(const op_call *call, ref_sink *sink, void *context) {
    static void (*const walks[OP_COUNT])(walk *) = {
#define OP(constant, name, family, help) [OP_##constant] = walk_##family,
#include "proto/ops/list.def"
#undef OP
    };
    if (!walks[call->op]) errx(EXIT_FAILURE, "%s has no reference", op_table[call->op].name);
    walk w = {.call = call, .sink = sink, .context = context};
    walks[call->op](&w);
    return w.faults;
}
