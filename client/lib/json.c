#include "client/lib/json.h"

static json_t *or_null(json_t *value) { return value ? value : json_null(); }

static json_t *list_to_json(msgpack_object_array list) {
    json_t *array = json_array();
    for (uint32_t i = 0; array && i < list.size; i++) {
        if (json_array_append_new(array, wire_to_json(&list.ptr[i])) == 0) continue;
        json_decref(array);
        array = NULL;
    }
    return array;
}

static json_t *map_to_json(msgpack_object_map map) {
    json_t *object = json_object();
    for (uint32_t i = 0; object && i < map.size; i++) {
        const wire_bytes key = wire_key(&map.ptr[i]);
        const char *text = key.size ? key.data : "";
        if (json_object_setn_new(object, text, key.size, wire_to_json(&map.ptr[i].val)) == 0)
            continue;
        json_decref(object);
        object = NULL;
    }
    return object;
}

json_t *wire_to_json(const wire_value *value) {
    switch (value->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(value->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return json_integer(value->via.u64 > INT64_MAX ? INT64_MAX : (json_int_t)value->via.u64);
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(value->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return or_null(json_real(value->via.f64));
    case MSGPACK_OBJECT_STR:
        return or_null(
            json_stringn(value->via.str.size ? value->via.str.ptr : "", value->via.str.size));
    case MSGPACK_OBJECT_ARRAY:
        return list_to_json(value->via.array);
    case MSGPACK_OBJECT_MAP:
        return map_to_json(value->via.map);
    default:
        return json_null();
    }
}

dcd_code reply_to_json_text(const wire_value *reply, char **json, dcd_error *error) {
    json_t *object = wire_to_json(reply);
    json_object_del(object, "code");
    const size_t size = json_dumpb(object, NULL, 0, JSON_COMPACT);
    *json = size ? calloc(size + 1, 1) : NULL;
    if (*json) json_dumpb(object, *json, size, JSON_COMPACT);
    json_decref(object);
    return *json ? DCD_OK : fail(error, DCD_OUT_OF_MEMORY, "no host memory for the reply");
}
