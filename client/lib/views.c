/* Views of a tensor, which may have open extents. */
#include <decoded/models.h>
#include <stdbool.h>

static bool has_axis(const dcd_tensor *t, int axis) {
    return axis >= 0 && axis < t->layout.ndim && t->layout.ndim <= DCD_MAX_DIMS;
}

static dcd_tensor refused(dcd_tensor t) {
    t.layout.ndim = -1;
    return t;
}

static dcd_tensor without_axis(dcd_tensor t, int axis) {
    t.layout.ndim--;
    for (int i = axis; i < t.layout.ndim; i++) {
        t.layout.shape[i] = t.layout.shape[i + 1];
        t.layout.strides[i] = t.layout.strides[i + 1];
    }
    return t;
}

dcd_tensor dcd_slice(dcd_tensor tensor, int axis, int64_t start, int64_t count) {
    dcd_layout *l = &tensor.layout;
    if (!has_axis(&tensor, axis) || start < 0 || count < 0 || start > l->shape[axis] ||
        count > l->shape[axis] - start)
        return refused(tensor);
    tensor.offset += (uint64_t)start * (uint64_t)l->strides[axis] * dcd_dtype_size(l->dtype);
    l->shape[axis] = count;
    return tensor;
}

dcd_tensor dcd_select(dcd_tensor tensor, int axis, int64_t index) {
    tensor = dcd_slice(tensor, axis, index, 1);
    return has_axis(&tensor, axis) ? without_axis(tensor, axis) : tensor;
}

dcd_tensor dcd_split(dcd_tensor tensor, int axis, int64_t count) {
    dcd_layout *l = &tensor.layout;
    if (!has_axis(&tensor, axis) || l->ndim == DCD_MAX_DIMS || count < 1 ||
        (count > 1 && (l->shape[axis] < 0 || l->shape[axis] % count != 0)))
        return refused(tensor);
    for (int i = l->ndim++; i > axis; i--) {
        l->shape[i] = l->shape[i - 1];
        l->strides[i] = l->strides[i - 1];
    }
    l->shape[axis + 1] /= count;
    l->shape[axis] = count;
    if (l->shape[axis + 1] > 0) l->strides[axis] *= l->shape[axis + 1];
    return tensor;
}

dcd_tensor dcd_join(dcd_tensor tensor, int axis) {
    dcd_layout *l = &tensor.layout;
    if (!has_axis(&tensor, axis) || !has_axis(&tensor, axis + 1)) return refused(tensor);
    const int64_t outer = l->shape[axis], inner = l->shape[axis + 1];
    if (outer == 1) return without_axis(tensor, axis);
    if (inner == 1) return without_axis(tensor, axis + 1);
    if (inner < 0 || (outer < 0 && outer != DCD_TOKENS) ||
        l->strides[axis] != inner * l->strides[axis + 1])
        return refused(tensor);
    l->shape[axis + 1] = outer == DCD_TOKENS ? DCD_TOKENS_TIMES(inner) : outer * inner;
    return without_axis(tensor, axis);
}

dcd_tensor dcd_swap(dcd_tensor tensor, int axis, int other) {
    if (!has_axis(&tensor, axis) || !has_axis(&tensor, other)) return refused(tensor);
    dcd_tensor swapped = tensor;
    swapped.layout.shape[axis] = tensor.layout.shape[other];
    swapped.layout.shape[other] = tensor.layout.shape[axis];
    swapped.layout.strides[axis] = tensor.layout.strides[other];
    swapped.layout.strides[other] = tensor.layout.strides[axis];
    return swapped;
}
