/* Copies parts of a workload to the host and holds them against the float64 reference. */
#include "tests/bench/samples.h"

#include "tests/reference/numbers.h"
#include "tests/reference/reference.h"

#include <inttypes.h>
#include <math.h>

enum { SAMPLES = 2 };

dcd_code download(const testbed *bed, void *dst, const void *src, uint64_t bytes,
                  dcd_error *error) {
    TRY(bed->backend->copy(bed->stream, dst, src, bytes, error));
    return bed->backend->stream_wait(bed->stream, error);
}

void narrow(op_tensor *tensor, int axis, int64_t first, int64_t count) {
    dcd_layout *layout = &tensor->layout;
    const int64_t element = (int64_t)dcd_dtype_size(layout->dtype);
    tensor->data = (char *)tensor->data + first * layout->strides[axis] * element;
    layout->shape[axis] = count;
}

static op_tensor on_device(const workload *work, int tensor) {
    op_call call;
    workload_call(work, work->sets - 1, &call);
    return call.tensors[tensor];
}

static dcd_code take(workload *work, op_tensor part, op_tensor *copy, dcd_error *error) {
    const int64_t bytes = dcd_layout_span(&part.layout);
    *copy = (op_tensor){workload_alloc(work, bytes, 1), part.layout};
    return download(work->bed, copy->data, part.data, bytes, error);
}

dcd_code take_all(workload *work, op_call *call, int tensor, dcd_error *error) {
    return take_range(work, call, tensor, 0, work->tensors[tensor].layout.shape[0], error);
}

dcd_code take_range(workload *work, op_call *call, int tensor, int64_t first, int64_t count,
                    dcd_error *error) {
    op_tensor part = on_device(work, tensor);
    if (!part.data) return DCD_OK;
    narrow(&part, 0, first, count);
    return take(work, part, &call->tensors[tensor], error);
}

dcd_code take_inner_range(workload *work, op_call *call, int tensor, int64_t outer, int64_t first,
                          int64_t count, dcd_error *error) {
    op_tensor part = on_device(work, tensor);
    if (!part.data) return DCD_OK;
    narrow(&part, 0, outer, 1);
    narrow(&part, 1, first, count);
    return take(work, part, &call->tensors[tensor], error);
}

static dcd_code gather(const testbed *bed, op_tensor from, const int32_t *rows, op_tensor to,
                       dcd_error *error) {
    const int64_t count = to.layout.shape[0];
    const int64_t bytes = dcd_layout_span(&to.layout) / count;
    copy_span spans[MAX_COPY_SPANS];
    int used = 0;
    for (int64_t i = 0; i < count; i++) {
        spans[used++] =
            (copy_span){(char *)to.data + i * bytes, (char *)from.data + rows[i] * bytes, bytes};
        if (used < MAX_COPY_SPANS && i + 1 < count) continue;
        TRY(bed->backend->copy_spans(bed->stream, spans, used, error));
        used = 0;
    }
    return DCD_OK;
}

/* The rows are gathered on the device first: a copy to the host for each would take seconds. */
dcd_code take_rows(workload *work, op_call *call, int tensor, const int32_t *rows, int64_t count,
                   dcd_error *error) {
    const testbed *bed = work->bed;
    const op_tensor whole = on_device(work, tensor);
    op_tensor part = whole;
    part.layout.shape[0] = count;
    TRY(bed->backend->scratch_alloc(bed->stream, dcd_layout_span(&part.layout), &part.data, error));
    dcd_code code = gather(bed, whole, rows, part, error);
    if (code == DCD_OK) code = take(work, part, &call->tensors[tensor], error);
    bed->backend->scratch_free(bed->stream, part.data);
    return code;
}

/* Outputs start as NaN, so this also finds the elements that were not written. */
static dcd_code require_finite(workload *work, int tensor, dcd_error *error) {
    op_tensor copy;
    TRY(take(work, on_device(work, tensor), &copy, error));
    const int64_t length = ref_row_length(&copy);
    double *values = workload_alloc(work, length, sizeof *values);
    for (int64_t row = 0; row < ref_row_count(&copy); row++) {
        ref_get_row(copy.layout.dtype, ref_row_at(&copy, row), length, values);
        for (int64_t i = 0; i < length; i++)
            if (!isfinite(values[i]))
                return fail(error, DCD_DEVICE_ERROR,
                            "wrong result: element %" PRId64 " of row %" PRId64 " of %s is %g", i,
                            row, op_table[work->op].tensors[tensor].name, values[i]);
    }
    return DCD_OK;
}

static dcd_code take_samples(workload *work, op_call calls[SAMPLES], dcd_error *error) {
    for (int i = 0; i < SAMPLES; i++) {
        workload_new_call(work, &calls[i]);
        TRY(work->row->family->sample(work, i > 0, &calls[i], error));
    }
    return DCD_OK;
}

static dcd_code compare(const op_call *before, const op_call *after, double allowed, double *worst,
                        dcd_error *error) {
    ref_verdict verdict;
    const bool within_limits = ref_compare(before, after, NULL, NULL, &verdict);
    for (int i = 0; i < OP_MAX_TENSORS; i++) *worst = fmax(*worst, verdict.worst[i]);
    if (verdict.faults != 0 || verdict.rows == 0)
        return fail(error, DCD_BAD_ARGUMENT, "a sample is not a valid call");
    if (within_limits || (allowed > 0 && *worst <= allowed)) return DCD_OK;
    return fail(error, DCD_DEVICE_ERROR, "wrong result: in a sample, %s", verdict.detail);
}

dcd_code verify(workload *work, double allowed, double *worst, dcd_error *error) {
    const op_info *op = &op_table[work->op];
    bool in_place = false;
    for (int i = 0; i < op->tensor_count; i++) {
        if (!work->tensors[i].data) continue;
        if (op->tensors[i].role == DCD_OUTPUT) TRY(require_finite(work, i, error));
        if (op->tensors[i].role == DCD_UPDATED) in_place = true;
    }

    op_call before[SAMPLES];
    op_call after[SAMPLES];
    TRY(take_samples(work, after, error));
    if (in_place) {
        TRY(workload_reset(work, error));
        TRY(take_samples(work, before, error));
    }
    *worst = 0;
    for (int i = 0; i < SAMPLES; i++)
        TRY(compare(in_place ? &before[i] : &after[i], &after[i], allowed, worst, error));
    return DCD_OK;
}
