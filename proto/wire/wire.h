/* Reading and writing the msgpack maps of docs/protocol.md.
 *
 * A parsed message points into the bytes it came from, which must outlive it. Readers answer
 * bad_message, naming the field. */
#ifndef DECODED_PROTO_WIRE_WIRE_H
#define DECODED_PROTO_WIRE_WIRE_H

#include "proto/error.h"

#include <msgpack.h>

enum {
    WIRE_VERSION = 1,
    WIRE_MAX_DEPTH = 8,
    WIRE_MAX_VALUES = 1 << 20,
    WIRE_TOKEN_BYTES = 24,
    WIRE_MAX_NAME = 255,
    WIRE_MAX_CLIENT_NAME = 64,
};

typedef msgpack_object wire_value;

/* A string or bytes; not NUL-terminated. */
typedef struct wire_bytes {
    const char *data;
    size_t size;
} wire_bytes;

/* For "%.*s": a peer's text, cut to a length that fits a message. */
#define WIRE_QUOTE(text)                                                                           \
    (int)((text).size < WIRE_MAX_NAME ? (text).size : WIRE_MAX_NAME), (text).data

typedef struct wire_message {
    msgpack_zone *zone;
    wire_value root; /* a map; every map within has string keys */
} wire_message;

/* Safe on any bytes: allocates only in proportion to values that are really there. */
dcd_code wire_parse(const void *bytes, size_t size, wire_message *message, dcd_error *error);
void wire_release(wire_message *message); /* also of a zeroed or released message */

bool wire_equals(wire_bytes text, const char *string);
static inline wire_bytes wire_key(const msgpack_object_kv *entry) {
    return (wire_bytes){entry->key.via.str.ptr, entry->key.via.str.size};
}

/* NULL if the field is absent or nil. */
const wire_value *wire_find(const wire_value *map, const char *key);
/* Refuses anything but a map whose keys are among the space-separated `keys`, each at most once. */
dcd_code wire_only(const wire_value *map, const char *keys, dcd_error *error);

/* An optional field that is absent leaves `*value` as it is. */
typedef enum wire_need { WIRE_OPTIONAL, WIRE_REQUIRED } wire_need;
dcd_code wire_get_uint(const wire_value *map, const char *key, wire_need need, uint64_t *value,
                       dcd_error *error);
dcd_code wire_get_bool(const wire_value *map, const char *key, wire_need need, bool *value,
                       dcd_error *error);
dcd_code wire_get_text(const wire_value *map, const char *key, wire_need need, wire_bytes *value,
                       dcd_error *error);
dcd_code wire_get_bytes(const wire_value *map, const char *key, wire_need need, wire_bytes *value,
                        dcd_error *error);
dcd_code wire_get_map(const wire_value *map, const char *key, wire_need need,
                      const wire_value **value, dcd_error *error);
dcd_code wire_get_list(const wire_value *map, const char *key, wire_need need,
                       msgpack_object_array *value, dcd_error *error);
/* The position of the field's text in `choices`, which ends with NULL. */
dcd_code wire_get_choice(const wire_value *map, const char *key, wire_need need,
                         const char *const *choices, int *value, dcd_error *error);

/* A reply's `code` and `message`. A code from a later version reads as DCD_IO. */
dcd_code wire_get_outcome(const wire_value *reply, dcd_error *error);

/* Builds one message. `key` is NULL inside a list. Running out of memory is remembered and
 * reported by wire_finish, so the calls between need no checks. Never move a writer. */
typedef struct wire_writer {
    msgpack_sbuffer buffer; /* `data` and `size` are the message, after wire_finish */
    msgpack_packer packer;
    struct {
        size_t at;
        uint32_t count;
    } open[WIRE_MAX_DEPTH];
    int depth;
    bool failed;
} wire_writer;

void wire_begin(wire_writer *writer); /* opens the outer map */
dcd_code wire_finish(wire_writer *writer, dcd_error *error);
void wire_discard(wire_writer *writer); /* frees the bytes, finished or not */

void wire_open_map(wire_writer *writer, const char *key);
void wire_open_list(wire_writer *writer, const char *key);
void wire_close(wire_writer *writer);
void wire_put_uint(wire_writer *writer, const char *key, uint64_t value);
void wire_put_int(wire_writer *writer, const char *key, int64_t value);
void wire_put_double(wire_writer *writer, const char *key, double value);
void wire_put_bool(wire_writer *writer, const char *key, bool value);
/* Bytes that are not UTF-8 become '?', so that any msgpack library can read the result. */
void wire_put_text(wire_writer *writer, const char *key, const char *text);
void wire_put_bytes(wire_writer *writer, const char *key, const void *data, size_t size);
void wire_put_value(wire_writer *writer, const char *key, const wire_value *value);
/* `code`, and for a failure `message`. */
void wire_put_outcome(wire_writer *writer, dcd_code code, const dcd_error *error);

/* The bytes of the UTF-8 character that starts `text`; 0 if there is none. */
size_t utf8_length(const char *text, size_t size);

#endif
