#include "proto/wire/wire.h"

#include <string.h>

enum { ZONE_CHUNK_BYTES = 4096 };

/* msgpack-c allocates for a declared count before it reads the entries, and does not tell truncated
 * or trailing bytes from success. So a message is walked once before the library sees it. */
typedef struct scanner {
    const uint8_t *at, *end;
    size_t values;
} scanner;

typedef struct header {
    enum { SCALAR, TEXT, LIST, MAP, REFUSED } kind;
    int length_bytes; /* big-endian bytes after the tag that give `length` */
    uint64_t length;  /* entries of a list or map, else bytes of payload */
} header;

static header header_of(uint8_t tag) {
    if (tag < 0x80 || tag >= 0xe0 || tag == 0xc0 || tag == 0xc2 || tag == 0xc3)
        return (header){SCALAR, 0, 0};
    if (tag < 0x90) return (header){MAP, 0, tag & 0x0fU};
    if (tag < 0xa0) return (header){LIST, 0, tag & 0x0fU};
    if (tag < 0xc0) return (header){TEXT, 0, tag & 0x1fU};
    if (tag >= 0xc4 && tag <= 0xc6) return (header){SCALAR, 1 << (tag - 0xc4), 0};  /* bin */
    if (tag == 0xca || tag == 0xcb) return (header){SCALAR, 0, 4U << (tag - 0xca)}; /* float */
    if (tag >= 0xcc && tag <= 0xd3) return (header){SCALAR, 0, 1U << (tag & 3)};    /* int */
    if (tag >= 0xd9 && tag <= 0xdb) return (header){TEXT, 1 << (tag - 0xd9), 0};
    if (tag >= 0xdc) return (header){tag < 0xde ? LIST : MAP, 2 << (tag & 1), 0};
    return (header){REFUSED, 0, 0};
}

static dcd_code truncated(dcd_error *error) {
    return fail(error, DCD_BAD_MESSAGE, "the message is truncated");
}

/* NOLINTNEXTLINE(misc-no-recursion): at most WIRE_MAX_DEPTH deep */
static dcd_code scan_value(scanner *s, int depth, bool is_key, dcd_error *error) {
    if (s->at == s->end) return truncated(error);
    if (++s->values > WIRE_MAX_VALUES)
        return fail(error, DCD_LIMIT, "a message may hold at most %d values", WIRE_MAX_VALUES);
    const uint8_t tag = *s->at++;
    header h = header_of(tag);
    if (h.kind == REFUSED)
        return fail(error, DCD_BAD_MESSAGE, "msgpack type 0x%02x is not part of the protocol", tag);
    if (depth == 0 && h.kind != MAP)
        return fail(error, DCD_BAD_MESSAGE, "the message is not a map");
    if (is_key && h.kind != TEXT) return fail(error, DCD_BAD_MESSAGE, "a key is not a string");
    if (s->end - s->at < h.length_bytes) return truncated(error);
    for (int i = 0; i < h.length_bytes; i++) h.length = h.length << 8 | *s->at++;
    if (h.length > (uint64_t)(s->end - s->at)) return truncated(error);
    if (h.kind == SCALAR || h.kind == TEXT) {
        s->at += h.length;
        return DCD_OK;
    }
    if (depth == WIRE_MAX_DEPTH)
        return fail(error, DCD_LIMIT, "a message may nest at most %d deep", WIRE_MAX_DEPTH);
    for (uint64_t i = 0; i < h.length; i++) {
        if (h.kind == MAP) TRY(scan_value(s, depth + 1, true, error));
        TRY(scan_value(s, depth + 1, false, error));
    }
    return DCD_OK;
}

dcd_code wire_parse(const void *bytes, size_t size, wire_message *message, dcd_error *error) {
    *message = (wire_message){0};
    if (size == 0) return fail(error, DCD_BAD_MESSAGE, "the message is empty");
    scanner s = {bytes, (const uint8_t *)bytes + size, 0};
    TRY(scan_value(&s, 0, false, error));
    if (s.at != s.end)
        return fail(error, DCD_BAD_MESSAGE, "%td bytes follow the message's map", s.end - s.at);
    message->zone = msgpack_zone_new(ZONE_CHUNK_BYTES);
    if (message->zone &&
        msgpack_unpack(bytes, size, NULL, message->zone, &message->root) == MSGPACK_UNPACK_SUCCESS)
        return DCD_OK;
    wire_release(message);
    return fail(error, DCD_OUT_OF_MEMORY, "no host memory to parse a message of %zu bytes", size);
}

void wire_release(wire_message *message) {
    if (message->zone) msgpack_zone_free(message->zone);
    *message = (wire_message){0};
}

bool wire_equals(wire_bytes text, const char *string) {
    if (text.size == 0) return !*string;
    return *(const char *)text.data == *string && strlen(string) == text.size &&
           !memcmp(text.data, string, text.size);
}

const wire_value *wire_find(const wire_value *map, const char *key) {
    if (!map || map->type != MSGPACK_OBJECT_MAP) return NULL;
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object_kv *entry = &map->via.map.ptr[i];
        if (wire_equals(wire_key(entry), key))
            return entry->val.type == MSGPACK_OBJECT_NIL ? NULL : &entry->val;
    }
    return NULL;
}

static const char *type_name(msgpack_object_type type) {
    switch (type) {
    case MSGPACK_OBJECT_NIL:
        return "nil";
    case MSGPACK_OBJECT_BOOLEAN:
        return "a boolean";
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return "an unsigned integer";
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return "a negative integer";
    case MSGPACK_OBJECT_STR:
        return "a string";
    case MSGPACK_OBJECT_BIN:
        return "bytes";
    case MSGPACK_OBJECT_ARRAY:
        return "a list";
    case MSGPACK_OBJECT_MAP:
        return "a map";
    default:
        return "a float";
    }
}

static int word_position(const char *words, wire_bytes word) {
    for (int position = 0; *words; position++) {
        const char *end = strchrnul(words, ' ');
        if ((size_t)(end - words) == word.size && memcmp(words, word.data, word.size) == 0)
            return position;
        words = *end ? end + 1 : end;
    }
    return -1;
}

dcd_code wire_only(const wire_value *map, const char *keys, dcd_error *error) {
    if (map->type != MSGPACK_OBJECT_MAP)
        return fail(error, DCD_BAD_MESSAGE, "got %s, needs a map", type_name(map->type));
    uint32_t seen = 0;
    for (uint32_t i = 0; i < map->via.map.size; i++) {
        const wire_bytes key = wire_key(&map->via.map.ptr[i]);
        const int position = word_position(keys, key);
        if (position < 0)
            return fail(error, DCD_BAD_MESSAGE, "unknown field '%.*s'; the fields here are: %s",
                        WIRE_QUOTE(key), keys);
        if (seen & 1U << position)
            return fail(error, DCD_BAD_MESSAGE, "field '%.*s' is given twice", WIRE_QUOTE(key));
        seen |= 1U << position;
    }
    return DCD_OK;
}

static dcd_code get(const wire_value *map, const char *key, wire_need need,
                    msgpack_object_type type, const wire_value **found, dcd_error *error) {
    *found = wire_find(map, key);
    if (!*found && need == WIRE_REQUIRED)
        return fail(error, DCD_BAD_MESSAGE, "field '%s' is missing", key);
    if (*found && (*found)->type != type)
        return fail(error, DCD_BAD_MESSAGE, "field '%s': got %s, needs %s", key,
                    type_name((*found)->type), type_name(type));
    return DCD_OK;
}

dcd_code wire_get_uint(const wire_value *map, const char *key, wire_need need, uint64_t *value,
                       dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_POSITIVE_INTEGER, &found, error));
    if (found) *value = found->via.u64;
    return DCD_OK;
}

dcd_code wire_get_bool(const wire_value *map, const char *key, wire_need need, bool *value,
                       dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_BOOLEAN, &found, error));
    if (found) *value = found->via.boolean;
    return DCD_OK;
}

dcd_code wire_get_text(const wire_value *map, const char *key, wire_need need, wire_bytes *value,
                       dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_STR, &found, error));
    if (found)
        *value = (wire_bytes){found->via.str.size ? found->via.str.ptr : "", found->via.str.size};
    return DCD_OK;
}

dcd_code wire_get_bytes(const wire_value *map, const char *key, wire_need need, wire_bytes *value,
                        dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_BIN, &found, error));
    if (found)
        *value = (wire_bytes){found->via.bin.size ? found->via.bin.ptr : "", found->via.bin.size};
    return DCD_OK;
}

dcd_code wire_get_map(const wire_value *map, const char *key, wire_need need,
                      const wire_value **value, dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_MAP, &found, error));
    if (found) *value = found;
    return DCD_OK;
}

dcd_code wire_get_list(const wire_value *map, const char *key, wire_need need,
                       msgpack_object_array *value, dcd_error *error) {
    const wire_value *found;
    TRY(get(map, key, need, MSGPACK_OBJECT_ARRAY, &found, error));
    if (found) *value = found->via.array;
    return DCD_OK;
}

dcd_code wire_get_choice(const wire_value *map, const char *key, wire_need need,
                         const char *const *choices, int *value, dcd_error *error) {
    wire_bytes text = {0};
    TRY(wire_get_text(map, key, need, &text, error));
    if (!text.data) return DCD_OK;
    char known[DCD_MESSAGE_SIZE / 4] = "";
    for (int i = 0; choices[i]; i++) {
        if (wire_equals(text, choices[i])) {
            *value = i;
            return DCD_OK;
        }
        const size_t at = strlen(known);
        snprintf(known + at, sizeof known - at, " %s", choices[i]);
    }
    return fail(error, DCD_BAD_MESSAGE, "field '%s': got '%.*s', needs one of:%s", key,
                WIRE_QUOTE(text), known);
}

dcd_code wire_get_outcome(const wire_value *reply, dcd_error *error) {
    wire_bytes name = {"", 0}, message = {"", 0};
    TRY(wire_get_text(reply, "code", WIRE_REQUIRED, &name, error));
    TRY(wire_get_text(reply, "message", WIRE_OPTIONAL, &message, error));
    dcd_code code;
    if (!code_from_name(name.data, name.size, &code)) code = DCD_IO;
    if (code == DCD_OK) return DCD_OK;
    const int length = message.size < DCD_MESSAGE_SIZE ? (int)message.size : DCD_MESSAGE_SIZE;
    return fail(error, code, "%.*s", length, message.data);
}
