/* Published names. Each is a tensor within a sealed buffer, and keeps that buffer alive. */
#ifndef DECODED_DAEMON_MEMORY_NAMES_H
#define DECODED_DAEMON_MEMORY_NAMES_H

#include "daemon/memory/buffers.h"
#include "proto/wire/wire_call.h"

typedef struct name {
    uint64_t id;
    wire_tensor tensor; /* in buffer form */
    buffer *buffer;     /* NULL while it is only staged */
    uid_t publisher;
    UT_hash_handle hh;
    char text[];
} name;

typedef struct name_table {
    heap *heap;
    name *all;
} name_table;

/* Not yet in any table; free() discards it. */
dcd_code name_create(wire_bytes text, const wire_value *tensor, name **created, dcd_error *error);
/* NULL if there is none. */
name *name_find(name_table *t, wire_bytes text);
/* The same, as not_found. */
dcd_code name_get(name_table *t, wire_bytes text, name **found, dcd_error *error);
/* LAYER:ARGUMENT, if that is published and the argument is an input; else NULL. */
name *layer_part(name_table *t, wire_bytes layer, const dcd_tensor_info *argument);
/* `denied` unless the user published it or is the administrator. */
dcd_code name_check_owner(const name *n, uid_t uid, dcd_error *error);

/* Seals the buffer, and replaces a name of the same text. */
void name_publish(name_table *t, name *n, buffer *b, uid_t publisher, account *releaser);
void name_remove(name_table *t, name *n, account *releaser);
void names_clear(name_table *t);

record_reader name_restore; /* of a name_table */

#endif
