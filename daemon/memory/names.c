#include "daemon/memory/names.h"

#include "daemon/host.h"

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

name *name_find(name_table *t, wire_bytes text) {
    name *n;
    HASH_FIND(hh, t->all, text.data, text.size, n);
    return n;
}

dcd_code name_get(name_table *t, wire_bytes text, name **found, dcd_error *error) {
    *found = name_find(t, text);
    if (*found) return DCD_OK;
    return fail(error, DCD_NOT_FOUND, "nothing is published as '%.*s'", WIRE_QUOTE(text));
}

name *layer_part(name_table *t, wire_bytes layer, const dcd_tensor_info *argument) {
    if (argument->role != DCD_INPUT) return NULL;
    char text[2 * WIRE_MAX_NAME];
    const int length = snprintf(text, sizeof text, "%.*s:%s", WIRE_QUOTE(layer), argument->name);
    return name_find(t, (wire_bytes){text, (size_t)length});
}

dcd_code name_check_owner(const name *n, uid_t uid, dcd_error *error) {
    if (n->publisher == uid || is_administrator(uid)) return DCD_OK;
    return fail(error, DCD_DENIED,
                "'%s' was published by another user; only they or the administrator can remove it",
                n->text);
}

static void add(name_table *t, name *n, buffer *b, uid_t publisher, account *releaser) {
    n->buffer = b;
    n->tensor.buffer = b->id;
    n->publisher = publisher;
    b->names++;
    name *old = name_find(t, (wire_bytes){n->text, strlen(n->text)});
    if (old) name_remove(t, old, releaser);
    HASH_ADD_STR(t->all, text, n);
}

void name_publish(name_table *t, name *n, buffer *b, uid_t publisher, account *releaser) {
    n->id = journal_new_id(t->heap->journal);
    buffer_seal(b, publisher);
    add(t, n, b, publisher, releaser);
    wire_writer record;
    record_begin(&record, "name");
    wire_put_text(&record, "name", n->text);
    wire_put_uint(&record, "publisher", publisher);
    wire_put_tensor(&record, "tensor", &n->tensor);
    journal_put(t->heap->journal, n->id, &record, -1, -1);
}

void name_remove(name_table *t, name *n, account *releaser) {
    journal_send(t->heap->journal, FRAME_DELETE, n->id);
    HASH_DEL(t->all, n);
    buffer_unname(n->buffer, releaser);
    free(n);
}

void names_clear(name_table *t) {
    name *n, *next;
    HASH_ITER (hh, t->all, n, next) name_remove(t, n, NULL);
}

dcd_code name_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    name_table *t = context;
    wire_bytes text = {"", 0};
    uint64_t publisher = 0;
    const wire_value *tensor = NULL;
    TRY(wire_get_text(record, "name", WIRE_REQUIRED, &text, error));
    TRY(wire_get_uint(record, "publisher", WIRE_REQUIRED, &publisher, error));
    TRY(wire_get_map(record, "tensor", WIRE_REQUIRED, &tensor, error));
    name *n;
    buffer *b;
    TRY(name_create(text, tensor, &n, error));
    n->id = stored->key;
    const dcd_code code = buffer_find(t->heap, NULL, n->tensor.buffer, &b, error);
    if (code == DCD_OK)
        add(t, n, b, (uid_t)publisher, NULL);
    else
        free(n);
    return code;
}
