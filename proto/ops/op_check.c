/* The checks that all ops share, around each op's own. */
#include "proto/ops/check.h"

#include <math.h>
#include <string.h>

static dcd_code check_layouts(const op_call *call, bool with_outputs, dcd_error *error) {
    const op_info *info = &op_table[call->op];
    for (int i = 0; i < info->tensor_count; i++) {
        const dcd_tensor_info *tensor = &info->tensors[i];
        if (!has(call, i)) {
            if (tensor->optional || (tensor->role == DCD_OUTPUT && !with_outputs)) continue;
            return fail(error, DCD_BAD_ARGUMENT, "%s: missing; %s needs it: %s", tensor->name,
                        info->name, tensor->help);
        }
        if (layout_check(layout_of(call, i), error) != DCD_OK) {
            error_prefix(error, "%s", tensor->name);
            return DCD_BAD_ARGUMENT;
        }
    }
    return DCD_OK;
}

static dcd_code check_options(const op_call *call, dcd_error *error) {
    const op_info *info = &op_table[call->op];
    for (int i = 0; i < info->option_count; i++)
        if (info->options[i].required && isnan(call->options[i]))
            return fail(error, DCD_BAD_ARGUMENT, "%s: missing; %s needs it: %s",
                        info->options[i].name, info->name, info->options[i].help);
    return DCD_OK;
}

dcd_code op_output_layouts(const op_call *call, dcd_layout outputs[OP_MAX_TENSORS],
                           dcd_error *error) {
    memset(outputs, 0, OP_MAX_TENSORS * sizeof *outputs);
    TRY(check_layouts(call, false, error));
    TRY(check_options(call, error));
    return op_table[call->op].infer(call, outputs, error);
}

static dcd_code check_output(const op_call *call, int index, const dcd_layout *wanted,
                             dcd_error *error) {
    const dcd_layout *got = layout_of(call, index);
    if (got->dtype != wanted->dtype || got->ndim != wanted->ndim ||
        memcmp(got->shape, wanted->shape, (size_t)got->ndim * sizeof *got->shape) != 0)
        REFUSE(index, "%s", layout_to_text(wanted).text);
    return DCD_OK;
}

/* The same address and the same steps: equal coordinates name the same element. */
static bool coincide(const op_tensor *a, const op_tensor *b) {
    if (a->layout.ndim != b->layout.ndim ||
        dcd_dtype_size(a->layout.dtype) != dcd_dtype_size(b->layout.dtype))
        return false;
    for (int axis = 0; axis < a->layout.ndim; axis++)
        if (a->layout.shape[axis] > 1 && b->layout.shape[axis] > 1 &&
            a->layout.strides[axis] != b->layout.strides[axis])
            return false;
    return a->data == b->data;
}

static dcd_code check_overlaps(const op_call *call, int index, dcd_error *error) {
    const op_info *info = &op_table[call->op];
    const op_tensor *written = &call->tensors[index];
    if (layout_overlaps_itself(&written->layout))
        REFUSE(index, "strides with which it does not overlap itself, not %s",
               dims_to_text(written->layout.ndim, written->layout.strides).text);
    for (int i = 0; i < info->tensor_count; i++) {
        const op_tensor *other = &call->tensors[i];
        if (i == index || !has(call, i)) continue;
        const bool may = (info->tensors[index].may_be >> i | info->tensors[i].may_be >> index) & 1;
        if (may && coincide(written, other)) continue;
        if (layouts_overlap((uintptr_t)written->data, &written->layout, (uintptr_t)other->data,
                            &other->layout))
            REFUSE(index, "memory of its own, but overlaps %s", info->tensors[i].name);
    }
    return DCD_OK;
}

dcd_code op_check(const op_call *call, op_checked *checked, dcd_error *error) {
    const op_info *info = &op_table[call->op];
    dcd_layout outputs[OP_MAX_TENSORS];
    TRY(check_layouts(call, true, error));
    TRY(check_options(call, error));
    TRY(info->infer(call, outputs, error));

    memset(checked, 0, sizeof *checked);
    checked->op = call->op;
    for (int i = 0; i < info->tensor_count; i++) {
        if (!has(call, i)) continue;
        const size_t size = dcd_dtype_size(dtype_of(call, i));
        if ((uintptr_t)call->tensors[i].data % size != 0)
            REFUSE(i, "a start aligned to its %zu-byte elements", size);
        if (info->tensors[i].role == DCD_OUTPUT) TRY(check_output(call, i, &outputs[i], error));
        if (info->tensors[i].traits & DCD_TRAIT_ALIGNED) TRY(expect_aligned(call, i, error));
        if (info->tensors[i].role != DCD_INPUT) checked->written |= 1U << i;
        if (dtype_of(call, i) == DCD_I32 && layout_of(call, i)->ndim == 2)
            checked->row_entries[i] = (int32_t)extent(call, i, 1);
    }
    TRY(info->bind(call, checked, error));
    memcpy(&checked->shape, &checked->args, info->shape_size); /* all args begin with the shape */

    for (int i = 0; i < info->tensor_count; i++)
        if (checked->written & 1U << i) TRY(check_overlaps(call, i, error));
    if (checked->work > MAX_CALL_WORK)
        return fail(error, DCD_LIMIT,
                    "this %s call could work through %.3g bytes, and the cap on a call is %.3g",
                    info->name, checked->work, MAX_CALL_WORK);
    return DCD_OK;
}
