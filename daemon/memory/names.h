/* Published names: tensors within sealed buffers, which they keep alive, and layers.
 *
 * A layer is the tensors named LAYER:ARGUMENT, which are its parts, or else a refusal. It has one
 * owner. Names change only through name_change.h, which makes a layer appear and go whole. */
#ifndef DECODED_DAEMON_MEMORY_NAMES_H
#define DECODED_DAEMON_MEMORY_NAMES_H

#include "daemon/memory/buffers.h"
#include "proto/ops/layers.h"
#include "proto/wire/wire_call.h"

typedef enum name_kind {
    NAME_TENSOR,
    NAME_REFUSAL,
    NAME_REMOVAL, /* only ever within a change */
} name_kind;

typedef enum name_state { NAME_SETTLED, NAME_COMING, NAME_GOING } name_state;

typedef struct name {
    tree_node in_order;  /* in the table */
    tree_node in_buffer; /* among the buffer's published ranges */
    uint64_t id;
    name_kind kind;
    part_kind part;
    name_state state;
    uint64_t change; /* the id of the one that it comes or goes with */
    uid_t publisher;
    wire_tensor tensor; /* in buffer form */
    buffer *buffer;     /* NULL until the tensor has its place */
    const char *cause;  /* of a refusal */
    struct family *family;
    struct name *next; /* in the family */
    uint16_t length, stem_length;
    char text[];
} name;

/* All that is published under one stem, such as "up": a tensor of that name, and the layer. */
typedef struct family {
    name *names;
    const bool *changed; /* NULL unless a change holds it; true once that has taken effect */
    UT_hash_handle hh;
    char stem[];
} family;

/* Set `heap`, and leave the rest zero. */
typedef struct name_table {
    heap *heap;
    family *families; /* a uthash table */
    tree_node *in_order;
    uint64_t count;
    struct unfinished *unfinished; /* during a restore: changes that the last engine began */
} name_table;

/* Each makes a name that is in no table; free() discards it. Any thread. */
dcd_code name_for_tensor(wire_bytes text, const wire_value *tensor, name **made, dcd_error *error);
dcd_code name_for_refusal(wire_bytes text, wire_bytes cause, name **made, dcd_error *error);
dcd_code name_for_removal(wire_bytes text, name **made, dcd_error *error);

static inline bool name_is_of_layer(const name *n) { return n->part || n->kind == NAME_REFUSAL; }

/* ---- Finding. These see a change only once it has taken effect ---- */

/* A tensor. The error says so if it is a layer, or is refused. */
dcd_code name_get(const name_table *t, wire_bytes text, const name **found, dcd_error *error);
/* If the op's lead names a layer, takes it and the inputs that the call leaves out from there. */
dcd_code names_expand_layer(const name_table *t, wire_call *call, dcd_error *error);
/* The cause if the name is also, or only, that of a refused layer; else NULL. */
const char *name_refusal(const name *n);
/* The first with the prefix that sorts after `after`, and the one after `n`; NULL at the end. A
 * text comes once, also where it names both a tensor and a refusal. */
const name *names_first(const name_table *t, wire_bytes prefix, wire_bytes after);
const name *names_next(const name *n, wire_bytes prefix);

/* ---- For changes ---- */

/* Made if need be; NULL if memory ran out. */
family *family_of(name_table *t, const name *n);
/* Ends a change's hold, and frees it if it is empty. */
void family_let_go(name_table *t, family *f);
void name_add(name_table *t, family *f, name *n);
/* These two reach the keeper with the next ordinary change. */
void name_record(const name_table *t, const name *n);
void name_remove(name_table *t, name *n, account *releaser);

/* ---- For the engine ---- */

void names_clear(name_table *t);
record_reader name_restore, unfinished_change_restore; /* of a name_table */
/* Completes or undoes the changes that were under way. Before buffers_end_restore. */
void names_end_restore(name_table *t);

#endif
