/* A publish or a remove: any number of names, which change at one instant or not at all.
 *
 * It is made in steps, between which the loop serves others. It first holds each family that it
 * touches and checks it, then adds its names unseen, takes effect, and last clears away the old
 * names. All changes take their families in one order, so two never wait for each other.
 *
 * While it is unfinished it has a record, which its names' records point to. An engine that finds
 * that record undoes the change. Deleting it is the instant at which the change takes effect. */
#ifndef DECODED_DAEMON_MEMORY_NAME_CHANGE_H
#define DECODED_DAEMON_MEMORY_NAME_CHANGE_H

#include "daemon/memory/names.h"
#include "daemon/slices.h"

/* Names that are in no table. It begins as zeros. */
typedef struct name_list {
    name **names;
    size_t count, room;
} name_list;

/* These three may run on any thread. The first takes the name, even on failure. */
dcd_code name_list_add(name_list *list, name *n, dcd_error *error);
/* Into the order that a change needs. Refuses a name that is to be published twice. */
dcd_code name_list_sort(name_list *list, dcd_error *error);
void name_list_clear(name_list *list);

typedef enum change_phase { HOLDING, ADDING, CLEARING, UNDOING } change_phase;

/* Set the fields up to `error`, and leave the rest zero. */
typedef struct name_change {
    name_table *table;
    name_list *list; /* sorted, with each tensor placed. The table takes its names */
    uid_t uid;
    bool replace;
    account *releaser;
    dcd_error *error; /* its `code` is the outcome */

    uint64_t id;
    change_phase phase;
    size_t next, held; /* positions in the list */
    int64_t growth;
    bool in_effect;
} name_change;

step_result name_change_step(name_change *change);

#endif
