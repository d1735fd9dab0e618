#include "daemon/memory/names.h"

#include "daemon/session/clients.h"

#include <stdio.h>
#include <stdlib.h>

static dcd_code check_text(wire_bytes text, dcd_error *error) {
    bool good = text.size >= 1 && text.size <= WIRE_MAX_NAME;
    for (size_t at = 0; good && at < text.size;) {
        const size_t length = utf8_length(text.data + at, text.size - at);
        good = length > 0 && (uint8_t)text.data[at] >= ' ' && text.data[at] != 0x7f;
        at += length;
    }
    if (good) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "a name needs 1 to %d bytes of UTF-8 with no control characters", WIRE_MAX_NAME);
}

dcd_code name_create(wire_bytes text, const wire_value *tensor, name **created, dcd_error *error) {
    wire_tensor parsed;
    TRY(check_text(text, error));
    TRY(wire_read_tensor(tensor, &parsed, error));
    if (parsed.place != WIRE_BUFFER)
        return fail(error, DCD_BAD_ARGUMENT, "only a tensor in a buffer can be published");
    name *n = calloc(1, sizeof *n + text.size + 1);
    if (!n) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a name");
    n->tensor = parsed;
    memcpy(n->text, text.data, text.size);
    *created = n;
    return DCD_OK;
}

name *name_find(engine *e, wire_bytes text) {
    name *n;
    HASH_FIND(hh, e->names, text.data, text.size, n);
    return n;
}

dcd_code name_get(engine *e, wire_bytes text, name **found, dcd_error *error) {
    *found = name_find(e, text);
    if (*found) return DCD_OK;
    return fail(error, DCD_NOT_FOUND, "nothing is published as '%.*s'", WIRE_QUOTE(text));
}

name *layer_part(engine *e, wire_bytes layer, const dcd_tensor_info *argument) {
    if (argument->role != DCD_INPUT) return NULL;
    char text[2 * WIRE_MAX_NAME];
    const int length = snprintf(text, sizeof text, "%.*s:%s", WIRE_QUOTE(layer), argument->name);
    return name_find(e, (wire_bytes){text, (size_t)length});
}

dcd_code name_check_owner(const name *n, uid_t uid, dcd_error *error) {
    if (n->publisher == uid || is_administrator(uid)) return DCD_OK;
    return fail(error, DCD_DENIED,
                "'%s' was published by another user; only they or the administrator can remove it",
                n->text);
}

static void add(engine *e, name *n, buffer *b, uid_t publisher) {
    n->buffer = b;
    n->tensor.buffer = b->id;
    n->publisher = publisher;
    b->names++;
    name *old = name_find(e, (wire_bytes){n->text, strlen(n->text)});
    if (old) name_remove(e, old);
    HASH_ADD_STR(e->names, text, n);
}

void name_publish(engine *e, name *n, buffer *b, uid_t publisher) {
    n->id = journal_new_id(&e->journal);
    buffer_seal(b, publisher);
    add(e, n, b, publisher);
    wire_writer record;
    record_begin(&record, "name");
    wire_put_text(&record, "name", n->text);
    wire_put_uint(&record, "publisher", publisher);
    wire_put_tensor(&record, "tensor", &n->tensor);
    journal_put(&e->journal, n->id, &record, -1, -1);
}

void name_remove(engine *e, name *n) {
    journal_send(&e->journal, FRAME_DELETE, n->id);
    HASH_DEL(e->names, n);
    buffer_unname(n->buffer);
    free(n);
}

void names_clear(engine *e) {
    name *n, *next;
    HASH_ITER (hh, e->names, n, next) name_remove(e, n);
}

void names_drop_staged(client *c) {
    name *n = c->staged_names;
    HASH_CLEAR(hh, c->staged_names);
    while (n) {
        name *next = n->hh.next;
        free(n);
        n = next;
    }
}

dcd_code name_restore(engine *e, uint64_t id, const wire_value *record, dcd_error *error) {
    wire_bytes text = {"", 0};
    uint64_t publisher = 0;
    const wire_value *tensor = NULL;
    TRY(wire_get_text(record, "name", WIRE_REQUIRED, &text, error));
    TRY(wire_get_uint(record, "publisher", WIRE_REQUIRED, &publisher, error));
    TRY(wire_get_map(record, "tensor", WIRE_REQUIRED, &tensor, error));
    name *n;
    buffer *b;
    TRY(name_create(text, tensor, &n, error));
    n->id = id;
    const dcd_code code = buffer_find(e, NULL, n->tensor.buffer, &b, error);
    if (code == DCD_OK)
        add(e, n, b, (uid_t)publisher);
    else
        free(n);
    return code;
}
