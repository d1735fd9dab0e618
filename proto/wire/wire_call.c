#include "proto/wire/wire_call.h"

#include "proto/layout.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static dcd_code read_dims(msgpack_object_array list, const char *key, int64_t *dims,
                          dcd_error *error) {
    if (list.size > DCD_MAX_DIMS)
        return fail(error, DCD_BAD_ARGUMENT, "%s has %u axes, and may have at most %d", key,
                    list.size, DCD_MAX_DIMS);
    for (uint32_t axis = 0; axis < list.size; axis++) {
        const wire_value *value = &list.ptr[axis];
        if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
            dims[axis] = value->via.i64;
        else if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
            dims[axis] = value->via.u64 > INT64_MAX ? INT64_MAX : (int64_t)value->via.u64;
        else
            return fail(error, DCD_BAD_MESSAGE, "field '%s' needs a list of integers", key);
    }
    return DCD_OK;
}

static dcd_code read_layout(const wire_value *map, bool open, dcd_layout *layout,
                            dcd_error *error) {
    wire_bytes name = {"", 0};
    msgpack_object_array shape = {0}, strides = {0};
    int64_t dims[DCD_MAX_DIMS] = {0};
    TRY(wire_get_text(map, "dtype", WIRE_REQUIRED, &name, error));
    TRY(wire_get_list(map, "shape", WIRE_REQUIRED, &shape, error));
    TRY(read_dims(shape, "shape", dims, error));
    const dcd_dtype dtype = dtype_from_text(name.data, name.size);
    if (dtype == DCD_NO_DTYPE)
        return fail(error, DCD_BAD_ARGUMENT, "unknown dtype '%.*s'", WIRE_QUOTE(name));
    *layout = dcd_dense(dtype, (int)shape.size, dims);
    if (wire_find(map, "strides")) {
        TRY(wire_get_list(map, "strides", WIRE_REQUIRED, &strides, error));
        if (strides.size != shape.size)
            return fail(error, DCD_BAD_ARGUMENT, "got %u strides for %u axes", strides.size,
                        shape.size);
        TRY(read_dims(strides, "strides", layout->strides, error));
    }
    return (open ? layout_check_open : layout_check)(layout, error);
}

dcd_code wire_read_layout(const wire_value *map, dcd_layout *layout, dcd_error *error) {
    return read_layout(map, false, layout, error);
}

static dcd_code read_tensor(const wire_value *value, bool open, wire_tensor *tensor,
                            dcd_error *error) {
    *tensor = (wire_tensor){0};
    if (wire_find(value, "name")) {
        tensor->place = WIRE_NAME;
        TRY(wire_only(value, "name", error));
        return wire_get_text(value, "name", WIRE_REQUIRED, &tensor->name, error);
    }
    if (wire_find(value, "buffer")) {
        tensor->place = WIRE_BUFFER;
        TRY(wire_only(value, "buffer dtype shape offset strides", error));
        TRY(wire_get_uint(value, "buffer", WIRE_REQUIRED, &tensor->buffer, error));
        TRY(wire_get_uint(value, "offset", WIRE_OPTIONAL, &tensor->offset, error));
        return read_layout(value, open, &tensor->layout, error);
    }
    tensor->place = WIRE_INLINE;
    TRY(wire_only(value, "dtype shape data", error));
    if (value->via.map.size == 0) return DCD_OK;
    TRY(wire_read_layout(value, &tensor->layout, error));
    TRY(wire_get_bytes(value, "data", WIRE_OPTIONAL, &tensor->data, error));
    if (tensor->data.data && (int64_t)tensor->data.size != layout_bytes(&tensor->layout))
        return fail(error, DCD_BAD_ARGUMENT, "got %zu bytes of data, but %s takes %" PRId64,
                    tensor->data.size, layout_to_text(&tensor->layout).text,
                    layout_bytes(&tensor->layout));
    return DCD_OK;
}

dcd_code wire_read_tensor(const wire_value *value, wire_tensor *tensor, dcd_error *error) {
    return read_tensor(value, false, tensor, error);
}

static void put_dims(wire_writer *writer, const char *key, int ndim, const int64_t *dims) {
    wire_open_list(writer, key);
    for (int axis = 0; axis < ndim; axis++) wire_put_int(writer, NULL, dims[axis]);
    wire_close(writer);
}

void wire_put_layout(wire_writer *writer, const dcd_layout *layout) {
    wire_put_text(writer, "dtype", dcd_dtype_name(layout->dtype));
    put_dims(writer, "shape", layout->ndim, layout->shape);
    if (layout_is_open(layout) || !layout_is_dense(layout))
        put_dims(writer, "strides", layout->ndim, layout->strides);
}

void wire_put_tensor(wire_writer *writer, const char *key, const wire_tensor *tensor) {
    wire_open_map(writer, key);
    if (tensor->place == WIRE_NAME) {
        const wire_value name = {MSGPACK_OBJECT_STR,
                                 {.str = {(uint32_t)tensor->name.size, tensor->name.data}}};
        wire_put_value(writer, "name", &name);
    } else if (tensor->layout.dtype != DCD_NO_DTYPE) {
        wire_put_layout(writer, &tensor->layout);
    }
    if (tensor->place == WIRE_BUFFER) {
        wire_put_uint(writer, "buffer", tensor->buffer);
        if (tensor->offset) wire_put_uint(writer, "offset", tensor->offset);
    }
    if (tensor->place == WIRE_INLINE && tensor->data.data)
        wire_put_bytes(writer, "data", tensor->data.data, tensor->data.size);
    wire_close(writer);
}

static dcd_code read_tensors(const wire_value *map, bool open, wire_call *call, dcd_error *error) {
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *entry = &map->via.map.ptr[i];
        const wire_bytes name = wire_key(entry);
        int index;
        TRY(op_find_tensor(call->op, name.data, name.size, &index, error));
        if (entry->val.type == MSGPACK_OBJECT_NIL) continue;
        if (call->tensors[index].place != WIRE_ABSENT)
            return fail(error, DCD_BAD_MESSAGE, "tensor '%.*s' is given twice", WIRE_QUOTE(name));
        const dcd_code code = read_tensor(&entry->val, open, &call->tensors[index], error);
        if (code != DCD_OK) {
            error_prefix(error, "%.*s", WIRE_QUOTE(name));
            return code;
        }
    }
    return DCD_OK;
}

static dcd_code read_option(const msgpack_object_kv *entry, op_call *call, dcd_error *error) {
    const wire_bytes name = wire_key(entry);
    const wire_value *value = &entry->val;
    int index;
    TRY(op_find_option(call->op, name.data, name.size, &index, error));
    switch (value->type) {
    case MSGPACK_OBJECT_NIL:
        return DCD_OK;
    case MSGPACK_OBJECT_BOOLEAN:
        return op_set_number(call, index, value->via.boolean, error);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return op_set_number(call, index, (double)value->via.u64, error);
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return op_set_number(call, index, (double)value->via.i64, error);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return op_set_number(call, index, value->via.f64, error);
    case MSGPACK_OBJECT_STR:
        return op_set_text(call, index, value->via.str.ptr, value->via.str.size, error);
    default:
        return fail(error, DCD_BAD_ARGUMENT, "%.*s: needs a number, a boolean or a string",
                    WIRE_QUOTE(name));
    }
}

static dcd_code read_call(const wire_value *map, bool open, wire_call *call, dcd_error *error) {
    static const wire_value empty = {.type = MSGPACK_OBJECT_MAP};
    const wire_value *tensors = &empty, *options = &empty;
    wire_bytes op = {"", 0};
    TRY(wire_get_text(map, "op", WIRE_REQUIRED, &op, error));
    TRY(wire_get_map(map, "tensors", WIRE_REQUIRED, &tensors, error));
    TRY(wire_get_map(map, "options", WIRE_OPTIONAL, &options, error));
    memset(call, 0, sizeof *call);
    TRY(op_find(op.data, op.size, &call->op, error));
    TRY(read_tensors(tensors, open, call, error));

    op_call settings;
    op_call_init(&settings, call->op);
    for (uint32_t i = 0; i < options->via.map.size; i++)
        TRY(read_option(&options->via.map.ptr[i], &settings, error));
    memcpy(call->options, settings.options, sizeof call->options);
    return DCD_OK;
}

dcd_code wire_read_call(const wire_value *map, wire_call *call, dcd_error *error) {
    return read_call(map, false, call, error);
}

dcd_code wire_read_open_call(const wire_value *map, wire_call *call, dcd_error *error) {
    return read_call(map, true, call, error);
}

void wire_put_sizes(wire_writer *writer, dcd_sizes sizes) {
    if (sizes.tokens) wire_put_int(writer, "tokens", sizes.tokens);
    if (sizes.sequences) wire_put_int(writer, "sequences", sizes.sequences);
}

void wire_put_call(wire_writer *writer, const wire_call *call) {
    const op_info *info = &op_table[call->op];
    wire_put_text(writer, "op", info->name);
    wire_open_map(writer, "tensors");
    for (int i = 0; i < info->tensor_count; i++)
        if (call->tensors[i].place != WIRE_ABSENT)
            wire_put_tensor(writer, info->tensors[i].name, &call->tensors[i]);
    wire_close(writer);

    wire_open_map(writer, "options");
    for (int i = 0; i < info->option_count; i++) {
        const dcd_option_info *option = &info->options[i];
        const double value = call->options[i];
        if (value == option->initial || isnan(value)) continue;
        if (option->kind == DCD_OPTION_CHOICE)
            wire_put_text(writer, option->name, option->choices[(int)value]);
        else
            wire_put_double(writer, option->name, value);
    }
    wire_close(writer);
}
