/* Building and viewing a case's tensors. */
#include "tests/conformance/trial.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static int64_t size_of(op_tensor x) { return (int64_t)dcd_dtype_size(x.layout.dtype); }
static size_t row_bytes(op_tensor x) { return (size_t)(ref_row_length(&x) * size_of(x)); }

op_call new_call(op_id op) {
    op_call call;
    op_call_init(&call, op);
    return call;
}

op_tensor blank(trial *t, dcd_dtype dtype, dims shape) {
    op_tensor x = {NULL, dcd_dense(dtype, shape.ndim, shape.extents)};
    const int64_t unit = t->packing == PADDED ? 16 / size_of(x) : 1;
    for (int axis = shape.ndim - 2; t->packing != DENSE && axis >= 0; axis--) {
        const int64_t inner = x.layout.strides[axis + 1] * shape.extents[axis + 1];
        x.layout.strides[axis] = roundup(inner, 2 * unit) + unit;
    }
    const int skew = t->packing == DENSE ? 0 : (int)(unit * size_of(x));
    x.data = arena_allocate(&t->memory, dcd_layout_span(&x.layout), skew);
    return x;
}

op_tensor normal(trial *t, dcd_dtype dtype, dims shape, double deviation) {
    const op_tensor x = blank(t, dtype, shape);
    ref_fill_normal(&t->random, &x, deviation);
    return x;
}

op_tensor uniform(trial *t, dcd_dtype dtype, dims shape, double least, double most) {
    const op_tensor x = blank(t, dtype, shape);
    ref_fill_uniform(&t->random, &x, least, most);
    return x;
}

op_tensor scalar(trial *t, double value) {
    const op_tensor x = blank(t, DCD_F32, (dims){t->packing != DENSE, {1}});
    set_value(x, 0, value);
    return x;
}

op_tensor indices(trial *t, dims shape, const int32_t *values) {
    const op_tensor x = blank(t, DCD_I32, shape);
    for (int64_t i = 0; i < element_count(x); i++) *index_at(x, i) = values[i];
    return x;
}

op_tensor sparse(trial *t, dcd_layout layout) {
    return (op_tensor){arena_reserve(&t->memory, dcd_layout_span(&layout)), layout};
}

op_tensor open_entry(trial *t, op_tensor whole, int64_t index) {
    const op_tensor entry = slice(whole, 0, index, 1);
    arena_open(&t->memory, entry.data, dcd_layout_span(&entry.layout));
    return entry;
}

void add_outputs(trial *t, op_call *call) {
    dcd_layout layouts[OP_MAX_TENSORS];
    const dcd_code code = op_output_layouts(call, layouts, &t->error);
    expect(t, code == DCD_OK, "%s", t->error.message);
    if (code != DCD_OK) abort(); /* the case itself is wrong */
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        if (!layouts[i].dtype || call->tensors[i].layout.dtype) continue;
        dims shape = {.ndim = layouts[i].ndim};
        memcpy(shape.extents, layouts[i].shape, sizeof shape.extents);
        call->tensors[i] = blank(t, layouts[i].dtype, shape);
    }
}

op_tensor slice(op_tensor whole, int axis, int64_t first, int64_t count) {
    whole.data = (char *)whole.data + first * whole.layout.strides[axis] * size_of(whole);
    whole.layout.shape[axis] = count;
    return whole;
}

op_tensor squeeze(op_tensor whole, int axis) {
    dcd_layout *layout = &whole.layout;
    for (layout->ndim--; axis < layout->ndim; axis++) {
        layout->shape[axis] = layout->shape[axis + 1];
        layout->strides[axis] = layout->strides[axis + 1];
    }
    return whole;
}

op_tensor unsqueeze(op_tensor whole, int axis) {
    dcd_layout *layout = &whole.layout;
    for (int i = layout->ndim++; i > axis; i--) {
        layout->shape[i] = layout->shape[i - 1];
        layout->strides[i] = layout->strides[i - 1];
    }
    layout->shape[axis] = 1;
    layout->strides[axis] = 7; /* never used, so any value must do */
    return whole;
}

void poison(op_tensor x) {
    for (int64_t row = 0; row < ref_row_count(&x); row++)
        memset(ref_row_at(&x, row), POISON, row_bytes(x));
}

static char *element_at(op_tensor x, int64_t position) {
    const int64_t length = ref_row_length(&x);
    return ref_row_at(&x, position / length) + position % length * size_of(x);
}

double value_at(op_tensor x, int64_t position) {
    return ref_get(x.layout.dtype, element_at(x, position), 0);
}

void set_value(op_tensor x, int64_t position, double value) {
    ref_set(x.layout.dtype, element_at(x, position), 0, value);
}

void set_signalling_nan(op_tensor x, int64_t position) {
    ((uint16_t *)x.data)[position] = x.layout.dtype == DCD_BF16 ? 0x7F81 : 0x7C01;
}

int32_t *index_at(op_tensor x, int64_t position) { return (int32_t *)element_at(x, position); }

int64_t element_count(op_tensor x) { return ref_row_count(&x) * ref_row_length(&x); }

int32_t *shuffled(trial *t, int32_t first, int32_t count) {
    int32_t *numbers = calloc((size_t)count + 1, sizeof *numbers);
    if (!numbers) abort();
    for (int32_t i = 0; i < count; i++) {
        const int64_t other = ref_between(&t->random, 0, i);
        numbers[i] = numbers[other];
        numbers[other] = first + i;
    }
    return numbers;
}

op_tensor result_of(const trial *t, op_tensor x) {
    if (x.layout.dtype) x.data = t->memory.after + ((char *)x.data - t->memory.before);
    return x;
}

void keep_results(trial *t) { arena_copy(&t->memory, t->memory.before, t->memory.after); }

void copy_tensor(op_tensor to, op_tensor from) {
    for (int64_t row = 0; row < ref_row_count(&to); row++)
        memcpy(ref_row_at(&to, row), ref_row_at(&from, row), row_bytes(to));
}

bool expect_same_bits(trial *t, op_tensor got, op_tensor wanted, const char *what) {
    const int64_t length = ref_row_length(&got);
    for (int64_t row = 0; row < ref_row_count(&got); row++) {
        if (memcmp(ref_row_at(&got, row), ref_row_at(&wanted, row), row_bytes(got)) == 0) continue;
        int64_t i = row * length;
        while (memcmp(element_at(got, i), element_at(wanted, i), (size_t)size_of(got)) == 0) i++;
        return expect(t, false, "%s: row %lld, element %lld is %.9g against %.9g", what,
                      (long long)row, (long long)(i % length), value_at(got, i),
                      value_at(wanted, i));
    }
    return t->outcome == PASSED;
}
