#include "client/lib/outputs.h"

#include "client/lib/link.h"
#include "proto/layout.h"

#include <stdlib.h>
#include <string.h>

dcd_code outputs_add(output_list *list, output item, dcd_error *error) {
    if (list->count == list->capacity) {
        const size_t capacity = list->capacity * 2 + 2;
        output *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items) return fail_no_memory(error);
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = item;
    list->bytes += (uint64_t)layout_bytes(&item.layout);
    return DCD_OK;
}

dcd_code outputs_add_read(output_list *list, uint32_t position, void *data, size_t size,
                          dcd_error *error) {
    const output item = {
        .position = position, .data = data, .layout = DCD_LAYOUT(DCD_U8, (int64_t)size)};
    return outputs_add(list, item, error);
}

/* A run is a stretch that is contiguous on both sides: the whole of a dense tensor, else a row. */
static size_t run_bytes(const dcd_layout *layout) {
    if (layout_is_dense(layout)) return (size_t)layout_bytes(layout);
    return (size_t)layout->shape[layout->ndim - 1] * dcd_dtype_size(layout->dtype);
}

static int64_t run_offset(const dcd_layout *layout, int64_t run) {
    int64_t offset = 0;
    for (int axis = layout->ndim - 2; axis >= 0; axis--) {
        offset += run % layout->shape[axis] * layout_byte_stride(layout, axis);
        run /= layout->shape[axis];
    }
    return offset;
}

void gather(char *dense, const char *strided, const dcd_layout *layout) {
    const size_t size = (size_t)layout_bytes(layout), step = run_bytes(layout);
    for (size_t at = 0; at < size; at += step)
        memcpy(dense + at, strided + run_offset(layout, (int64_t)(at / step)), step);
}

static void scatter(char *strided, const char *dense, const dcd_layout *layout) {
    const size_t size = (size_t)layout_bytes(layout), step = run_bytes(layout);
    for (size_t at = 0; at < size; at += step)
        memcpy(strided + run_offset(layout, (int64_t)(at / step)), dense + at, step);
}

/* `call` and `read` answer with one item, where `calls` and `run` answer with a list. */
static const wire_value *find_bytes(const output *item, const wire_value *reply) {
    const wire_value *value = wire_find(reply, item->tensor ? "outputs" : "data");
    if (value && value->type == MSGPACK_OBJECT_ARRAY)
        value =
            item->position < value->via.array.size ? &value->via.array.ptr[item->position] : NULL;
    return item->tensor ? wire_find(wire_find(value, item->tensor), "data") : value;
}

dcd_code outputs_deliver(const output_list *list, const wire_value *reply, dcd_error *error) {
    for (size_t i = 0; i < list->count; i++) {
        const output *item = &list->items[i];
        const int64_t size = layout_bytes(&item->layout);
        const wire_value *bytes = find_bytes(item, reply);
        if (size == 0 || (!bytes && item->optional)) continue;
        if (!bytes || bytes->type != MSGPACK_OBJECT_BIN || bytes->via.bin.size != size)
            return fail(error, DCD_BAD_MESSAGE, "the daemon's reply lacks the %lld bytes of %s",
                        (long long)size, item->tensor ? item->tensor : "a read");
        scatter(item->data, bytes->via.bin.ptr, &item->layout);
    }
    return DCD_OK;
}
