#include "proto/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* No size or stride in bytes passes this, so sums of a few of them cannot overflow. */
#define MAX_BYTES ((int64_t)1 << 56)

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {{"none", 0},
#define X(constant, name, size) {name, size},
              DCD_DTYPE_MAP(X)
#undef X
};

const char *dcd_dtype_name(dcd_dtype dtype) {
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].name : "unknown";
}

size_t dcd_dtype_size(dcd_dtype dtype) {
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].size : 0;
}

dcd_dtype dtype_from_text(const char *name, size_t length) {
    for (size_t i = 1; i < COUNT_OF(dtypes); i++)
        if (strlen(dtypes[i].name) == length && memcmp(dtypes[i].name, name, length) == 0)
            return (dcd_dtype)i;
    return DCD_NO_DTYPE;
}

dcd_dtype dcd_dtype_from_name(const char *name) {
    return name ? dtype_from_text(name, strlen(name)) : DCD_NO_DTYPE;
}

static bool multiply(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product) && *product <= MAX_BYTES;
}

dcd_layout dcd_dense(dcd_dtype dtype, int ndim, const int64_t *shape) {
    dcd_layout layout = {.dtype = dtype, .ndim = ndim};
    if (ndim < 0 || ndim > DCD_MAX_DIMS) return layout;
    int64_t stride = 1;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        layout.shape[axis] = shape[axis];
        layout.strides[axis] = stride;
        if (shape[axis] > 1 && !multiply(stride, shape[axis], &stride)) stride = MAX_BYTES;
    }
    return layout;
}

/* The count of DCD_TOKENS_TIMES, which is 1 for DCD_TOKENS; 0 for any other extent. */
static int64_t per_token(int64_t extent) {
    const int64_t step = DCD_TOKENS - DCD_TOKENS_TIMES(2);
    if (extent > DCD_TOKENS || extent < INT32_MIN || (DCD_TOKENS - extent) % step != 0) return 0;
    return (DCD_TOKENS - extent) / step + 1;
}

dcd_sizes layout_follows(const dcd_layout *layout) {
    dcd_sizes follows = {0};
    for (int axis = 0; axis < layout->ndim && axis < DCD_MAX_DIMS; axis++) {
        const int64_t extent = layout->shape[axis];
        if (per_token(extent) || extent == DCD_TOKENS_PLUS_1) follows.tokens = 1;
        if (extent == DCD_SEQUENCES || extent == DCD_SEQUENCES_PLUS_1) follows.sequences = 1;
    }
    return follows;
}

bool layout_is_open(const dcd_layout *layout) {
    const dcd_sizes follows = layout_follows(layout);
    return follows.tokens || follows.sequences;
}

dcd_layout layout_at(const dcd_layout *layout, dcd_sizes sizes) {
    dcd_layout closed = *layout;
    for (int axis = 0; axis < layout->ndim && axis < DCD_MAX_DIMS; axis++) {
        const int64_t extent = layout->shape[axis];
        if (per_token(extent)) closed.shape[axis] = per_token(extent) * sizes.tokens;
        if (extent == DCD_TOKENS_PLUS_1) closed.shape[axis] = (int64_t)sizes.tokens + 1;
        if (extent == DCD_SEQUENCES) closed.shape[axis] = sizes.sequences;
        if (extent == DCD_SEQUENCES_PLUS_1) closed.shape[axis] = (int64_t)sizes.sequences + 1;
    }
    return closed;
}

static bool sizes_fit(const dcd_layout *layout) {
    const int64_t size = (int64_t)dcd_dtype_size(layout->dtype);
    int64_t bytes = size;
    for (int axis = 0; axis < layout->ndim; axis++) {
        int64_t reach;
        if (layout->shape[axis] < 2) continue;
        if (!multiply(bytes, layout->shape[axis], &bytes) ||
            !multiply(layout->strides[axis], size, &reach) ||
            !multiply(reach, layout->shape[axis], &reach))
            return false;
    }
    return true;
}

dcd_code layout_check(const dcd_layout *layout, dcd_error *error) {
    if (dcd_dtype_size(layout->dtype) == 0)
        return fail(error, DCD_BAD_ARGUMENT, "%d is not a dtype", (int)layout->dtype);
    if (layout->ndim < 0 || layout->ndim > DCD_MAX_DIMS)
        return fail(error, DCD_BAD_ARGUMENT, "got %d axes, needs 0 to %d", layout->ndim,
                    DCD_MAX_DIMS);
    if (layout_is_open(layout))
        return fail(error, DCD_BAD_ARGUMENT,
                    "an extent is negative, which leaves it open, and only a step's tensors in "
                    "buffers may have that");
    for (int axis = 0; axis < layout->ndim; axis++)
        if (layout->shape[axis] < 0 || layout->strides[axis] < 0)
            return fail(error, DCD_BAD_ARGUMENT,
                        "axis %d has extent %" PRId64 " and stride %" PRId64
                        ", and neither may be negative",
                        axis, layout->shape[axis], layout->strides[axis]);
    if (!sizes_fit(layout))
        return fail(error, DCD_BAD_ARGUMENT, "%s with strides %s is larger than any memory",
                    layout_to_text(layout).text, dims_to_text(layout->ndim, layout->strides).text);
    const int last = layout->ndim - 1;
    if (last >= 0 && layout->shape[last] > 1 && layout->strides[last] != 1 && layout_count(layout))
        return fail(error, DCD_BAD_ARGUMENT, "got strides %s, needs a contiguous last axis",
                    dims_to_text(layout->ndim, layout->strides).text);
    return DCD_OK;
}

dcd_code layout_check_open(const dcd_layout *layout, dcd_error *error) {
    const dcd_layout least = layout_at(layout, (dcd_sizes){1, 1});
    return layout_check(&least, error);
}

int64_t layout_count(const dcd_layout *layout) {
    int64_t count = 1;
    for (int axis = 0; axis < layout->ndim; axis++) count *= layout->shape[axis];
    return count;
}

int64_t layout_bytes(const dcd_layout *layout) {
    return layout_count(layout) * (int64_t)dcd_dtype_size(layout->dtype);
}

int64_t layout_byte_stride(const dcd_layout *layout, int axis) {
    if (layout->shape[axis] < 2) return 0;
    return layout->strides[axis] * (int64_t)dcd_dtype_size(layout->dtype);
}

/* The bytes spanned by the axes whose strides `period` does not divide; by all, for period 0. */
static int64_t span_within(const dcd_layout *layout, int64_t period) {
    if (layout_count(layout) == 0) return 0;
    int64_t span = (int64_t)dcd_dtype_size(layout->dtype);
    for (int axis = 0; axis < layout->ndim; axis++) {
        const int64_t stride = layout_byte_stride(layout, axis);
        if (period == 0 || stride % period != 0) span += (layout->shape[axis] - 1) * stride;
    }
    return span;
}

int64_t dcd_layout_span(const dcd_layout *layout) {
    return layout && layout_check(layout, NULL) == DCD_OK ? span_within(layout, 0) : -1;
}

bool layout_is_dense(const dcd_layout *layout) {
    const dcd_layout dense = dcd_dense(layout->dtype, layout->ndim, layout->shape);
    for (int axis = 0; axis < layout->ndim; axis++)
        if (layout->shape[axis] > 1 && layout->strides[axis] != dense.strides[axis])
            return layout_count(layout) == 0;
    return true;
}

/* Each axis must step over all the axes whose strides are no larger. */
bool layout_overlaps_itself(const dcd_layout *layout) {
    if (layout_count(layout) == 0) return false;
    for (int axis = 0; axis < layout->ndim; axis++) {
        if (layout->shape[axis] < 2) continue;
        int64_t inner = 1;
        for (int other = 0; other < layout->ndim; other++)
            if (other != axis && layout->strides[other] <= layout->strides[axis])
                inner += (layout->shape[other] - 1) * layout->strides[other];
        if (layout->strides[axis] < inner) return true;
    }
    return false;
}

/* Column slices of one tensor: modulo one of a's strides, a and b cover separate ranges. */
static bool interleaved(uintptr_t a_address, const dcd_layout *a, uintptr_t b_address,
                        const dcd_layout *b) {
    for (int axis = 0; axis < a->ndim; axis++) {
        const int64_t period = layout_byte_stride(a, axis);
        if (period == 0) continue;
        const int64_t gap = ((int64_t)(b_address - a_address) % period + period) % period;
        if (span_within(a, period) <= gap && gap + span_within(b, period) <= period) return true;
    }
    return false;
}

bool layouts_overlap(uintptr_t a_address, const dcd_layout *a, uintptr_t b_address,
                     const dcd_layout *b) {
    const uintptr_t a_end = a_address + (uintptr_t)span_within(a, 0);
    const uintptr_t b_end = b_address + (uintptr_t)span_within(b, 0);
    if (a_end == a_address || b_end == b_address) return false;
    if (a_end <= b_address || b_end <= a_address) return false;
    return !interleaved(a_address, a, b_address, b) && !interleaved(b_address, b, a_address, a);
}

layout_text dims_to_text(int ndim, const int64_t *dims) {
    layout_text out = {"["};
    size_t at = 1;
    for (int axis = 0; axis < ndim && axis < DCD_MAX_DIMS; axis++) {
        const char *comma = axis ? ", " : "";
        const size_t room = sizeof out.text - at;
        at += (size_t)(dims[axis] < 0
                           ? snprintf(out.text + at, room, "%s*", comma)
                           : snprintf(out.text + at, room, "%s%" PRId64, comma, dims[axis]));
    }
    out.text[at] = ']';
    return out;
}

layout_text layout_to_text(const dcd_layout *layout) {
    layout_text out;
    snprintf(out.text, sizeof out.text, "%.8s %.140s", dcd_dtype_name(layout->dtype),
             dims_to_text(layout->ndim, layout->shape).text);
    return out;
}

size_text size_to_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < COUNT_OF(units); unit++) value /= 1024;
    size_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return out;
}
