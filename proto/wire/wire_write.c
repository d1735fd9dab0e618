/* Maps and lists are opened with a 32-bit count that is filled in when they close, so that a
 * writer need not count its fields first. */
#include "proto/wire/wire.h"

#include <string.h>

enum { MAP32 = 0xdf, LIST32 = 0xdd, COUNT_BYTES = 4 };

static int append(void *context, const char *data, size_t size) {
    wire_writer *writer = context;
    if (size && !writer->failed && msgpack_sbuffer_write(&writer->buffer, data, size) != 0)
        writer->failed = true;
    return 0;
}

size_t utf8_length(const char *text, size_t size) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)text;
    if (size == 0) return 0;
    if (bytes[0] < 0x80) return 1;
    const size_t length = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > size) return 0;
    uint32_t point = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return 0;
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    const bool surrogate = point >= 0xd800 && point < 0xe000;
    return point >= least[length] && point <= 0x10ffff && !surrogate ? length : 0;
}

static void pack_text(wire_writer *writer, const char *text) {
    const size_t size = strlen(text);
    msgpack_pack_str(&writer->packer, size);
    append(writer, text, size);
    if (writer->failed) return;
    char *copy = writer->buffer.data + writer->buffer.size - size;
    for (size_t at = 0; at < size;) {
        const size_t length = utf8_length(copy + at, size - at);
        if (length == 0) copy[at] = '?';
        at += length ? length : 1;
    }
}

static void start_entry(wire_writer *writer, const char *key) {
    if (writer->depth > 0) writer->open[writer->depth - 1].count++;
    if (key) pack_text(writer, key);
}

static void open_container(wire_writer *writer, const char *key, uint8_t tag) {
    const uint8_t header[1 + COUNT_BYTES] = {tag};
    start_entry(writer, key);
    if (writer->depth == WIRE_MAX_DEPTH) {
        writer->failed = true;
        return;
    }
    writer->open[writer->depth].at = writer->buffer.size + 1;
    writer->open[writer->depth++].count = 0;
    append(writer, (const char *)header, sizeof header);
}

void wire_open_map(wire_writer *writer, const char *key) { open_container(writer, key, MAP32); }

void wire_open_list(wire_writer *writer, const char *key) { open_container(writer, key, LIST32); }

void wire_close(wire_writer *writer) {
    if (writer->depth == 0) return;
    writer->depth--;
    if (writer->failed) return;
    const uint32_t count = writer->open[writer->depth].count;
    uint8_t *at = (uint8_t *)writer->buffer.data + writer->open[writer->depth].at;
    for (int i = 0; i < COUNT_BYTES; i++) at[i] = (uint8_t)(count >> 8 * (COUNT_BYTES - 1 - i));
}

void wire_begin(wire_writer *writer) {
    *writer = (wire_writer){0};
    msgpack_packer_init(&writer->packer, writer, append);
    wire_open_map(writer, NULL);
}

dcd_code wire_finish(wire_writer *writer, dcd_error *error) {
    while (writer->depth > 0) wire_close(writer);
    if (writer->failed) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a message");
    return DCD_OK;
}

void wire_discard(wire_writer *writer) {
    msgpack_sbuffer_destroy(&writer->buffer);
    *writer = (wire_writer){0};
}

void wire_put_uint(wire_writer *writer, const char *key, uint64_t value) {
    start_entry(writer, key);
    msgpack_pack_uint64(&writer->packer, value);
}

void wire_put_int(wire_writer *writer, const char *key, int64_t value) {
    start_entry(writer, key);
    msgpack_pack_int64(&writer->packer, value);
}

void wire_put_double(wire_writer *writer, const char *key, double value) {
    start_entry(writer, key);
    msgpack_pack_double(&writer->packer, value);
}

void wire_put_bool(wire_writer *writer, const char *key, bool value) {
    start_entry(writer, key);
    if (value)
        msgpack_pack_true(&writer->packer);
    else
        msgpack_pack_false(&writer->packer);
}

void wire_put_text(wire_writer *writer, const char *key, const char *text) {
    start_entry(writer, key);
    pack_text(writer, text);
}

void wire_put_bytes(wire_writer *writer, const char *key, const void *data, size_t size) {
    start_entry(writer, key);
    msgpack_pack_bin(&writer->packer, size);
    append(writer, data, size);
}

void wire_put_value(wire_writer *writer, const char *key, const wire_value *value) {
    start_entry(writer, key);
    msgpack_pack_object(&writer->packer, *value);
}

void wire_put_outcome(wire_writer *writer, dcd_code code, const dcd_error *error) {
    wire_put_text(writer, "code", dcd_code_name(code));
    if (code != DCD_OK)
        wire_put_text(writer, "message", error ? error->message : dcd_code_meaning(code));
}
