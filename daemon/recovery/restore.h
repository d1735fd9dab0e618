/* Taking over from the last engine. The keeper sends its records oldest first, so whatever a record
 * refers to has been restored before it. */
#ifndef DECODED_DAEMON_RECOVERY_RESTORE_H
#define DECODED_DAEMON_RECOVERY_RESTORE_H

#include "daemon/recovery/journal.h"

typedef struct record_list {
    frame *frames;
    size_t count, room;
} record_list;

/* Who reads the records of one `kind`. */
typedef struct record_kind {
    const char *name;
    record_reader *read;
    void *context;
} record_kind;

/* All are read before any is acted on, since the keeper does not listen while it sends. */
dcd_code records_receive(const journal *j, record_list *records, dcd_error *error);
/* Restores the ledger and hands each other record to its kind. `kinds` ends with one that has no
 * name. Empties the list. */
dcd_code records_restore(journal *j, record_list *records, const record_kind *kinds,
                         dcd_error *error);

#endif
