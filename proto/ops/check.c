#include "proto/ops/check.h"

#include <stdarg.h>
#include <stdio.h>

enum { ALIGNMENT = 16 };

static const char *name_of(const op_call *call, int index) {
    return op_table[call->op].tensors[index].name;
}

int64_t extent(const op_call *call, int index, int axis) {
    const dcd_layout *layout = layout_of(call, index);
    if (axis < 0) axis += layout->ndim;
    return axis >= 0 && axis < layout->ndim ? layout->shape[axis] : 1;
}

bool is_scalar(const op_call *call, int index) {
    return layout_of(call, index)->ndim <= 1 && extent(call, index, 0) == 1;
}

void refuse_tensor(const op_call *call, int index, dcd_error *error, const char *needs, ...) {
    char text[DCD_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, needs);
    vsnprintf(text, sizeof text, needs, arguments);
    va_end(arguments);
    error_format(error, DCD_BAD_ARGUMENT, "%s: got %s, needs %s", name_of(call, index),
                 layout_to_text(layout_of(call, index)).text, text);
}

/* "f32, f16 or bf16" */
static layout_text dtypes_to_text(uint32_t dtypes) {
    layout_text out = {""};
    size_t at = 0;
    while (dtypes) {
        const dcd_dtype dtype = (dcd_dtype)__builtin_ctz(dtypes);
        dtypes &= dtypes - 1;
        const char *joint = dtypes ? ", " : " or ";
        at += (size_t)snprintf(out.text + at, sizeof out.text - at, "%s%s", at ? joint : "",
                               dcd_dtype_name(dtype));
    }
    return out;
}

dcd_code expect_tensor(const op_call *call, int index, uint32_t dtypes, const char *pattern,
                       int ndim, const int64_t *dims, dcd_error *error) {
    if (!has(call, index)) return DCD_OK;
    const dcd_layout *layout = layout_of(call, index);
    bool matches = (dtypes & ONLY(layout->dtype)) && layout->ndim == ndim;
    for (int axis = 0; matches && axis < ndim; axis++) {
        if (layout->shape[axis] > INT32_MAX) REFUSE(index, "extents below 2^31");
        matches = dims[axis] == ANY || dims[axis] == layout->shape[axis];
    }
    if (!matches)
        REFUSE(index, "%s %s, here %s", dtypes_to_text(dtypes).text, pattern,
               dims_to_text(ndim, dims).text);
    if (layout->dtype == DCD_I32 && layout_count(layout) > MAX_INDEX_ENTRIES)
        REFUSE(index, "at most %d entries", MAX_INDEX_ENTRIES);
    return DCD_OK;
}

dcd_code expect_scalar(const op_call *call, int index, dcd_error *error) {
    if (has(call, index) && (dtype_of(call, index) != DCD_F32 || !is_scalar(call, index)))
        REFUSE(index, "a scalar: f32 [] or [1]");
    return DCD_OK;
}

dcd_code expect_presence(const op_call *call, int index, bool wanted, const char *reason,
                         dcd_error *error) {
    if (has(call, index) == wanted) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s: %s %s", name_of(call, index),
                wanted ? "missing, and needed with" : "cannot be given with", reason);
}

bool is_aligned(const op_call *call, int index) {
    const dcd_layout *layout = layout_of(call, index);
    uintptr_t bits = (uintptr_t)call->tensors[index].data;
    for (int axis = 0; axis < layout->ndim - 1; axis++)
        bits |= (uintptr_t)layout_byte_stride(layout, axis);
    return bits % ALIGNMENT == 0;
}

bool holds_octets(const op_call *call, uint32_t tensors) {
    for (; tensors; tensors &= tensors - 1) {
        const int i = __builtin_ctz(tensors);
        if (has(call, i) && (!is_aligned(call, i) || extent(call, i, -1) % 8 != 0)) return false;
    }
    return true;
}

dcd_code expect_aligned(const op_call *call, int index, dcd_error *error) {
    const dcd_layout *layout = layout_of(call, index);
    if (is_aligned(call, index) || layout_count(layout) == 0) return DCD_OK;
    REFUSE(index,
           "its start and strides aligned to %d bytes, but starts at byte %d of %d with strides %s",
           ALIGNMENT, (int)((uintptr_t)call->tensors[index].data % ALIGNMENT), ALIGNMENT,
           dims_to_text(layout->ndim, layout->strides).text);
}

operand operand_of(const op_call *call, int index, int rank) {
    const dcd_layout *layout = layout_of(call, index);
    operand out = {0};
    if (!has(call, index)) return out;
    out.data = call->tensors[index].data;
    out.dtype = layout->dtype;
    const int missing = rank > layout->ndim ? rank - layout->ndim : 0;
    for (int axis = missing; axis < rank; axis++)
        out.stride[axis] = layout_byte_stride(layout, axis - missing);
    return out;
}

double bytes_of(const op_call *call, int index) {
    return has(call, index) ? (double)layout_bytes(layout_of(call, index)) : 0;
}
