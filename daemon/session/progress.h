/* How far each client's requests have come, in memory that the keeper holds. After a crash it tells
 * three kinds of request apart:
 *
 *   launched, with no reply     outcome_unknown: it may have left a state half written
 *   queued behind one of those  out_of_order: it is not run, since it would build on that state
 *   never launched, otherwise   it runs when it is sent again
 *
 * The fields are request numbers. They are part of the stored format. */
#ifndef DECODED_DAEMON_SESSION_PROGRESS_H
#define DECODED_DAEMON_SESSION_PROGRESS_H

#include "daemon/recovery/journal.h"

#include <stdatomic.h>

typedef struct progress {
    _Atomic uint64_t launched;  /* the last that may have had an effect; the device thread's too */
    uint64_t answered, arrived; /* the highest; `answered` cannot be given to an engine anew */
    uint64_t oldest;            /* unanswered */

    /* What crashes have left. */
    uint64_t lost;                  /* up to here a reply may be gone */
    uint64_t doomed;                /* up to here work had arrived behind a launch with no reply */
    uint64_t unrun_after, unrun_to; /* never launched, and too late to be */
    uint64_t retried;               /* the first that an engine was last given anew */
    uint64_t unused[7];
} progress;

/* One for each of the ledger's slots. */
typedef struct progress_table {
    progress *slots;
} progress_table;

record_reader progress_restore; /* of a progress_table */
/* Makes the table unless it was restored, as it is not from an engine that kept none. */
dcd_code progress_open(progress_table *table, journal *j, dcd_error *error);

/* Of a client all of whose requests before `next_seq` have been answered. */
void progress_reset(progress *p, uint64_t next_seq);
/* For a new engine, with the number that the last would have started next. Returns the one that
 * this engine starts with. */
uint64_t progress_take_over(progress *p, uint64_t next_seq, bool has_replies);

void progress_note_launch(progress *p, uint64_t seq);
/* Refuses work behind an unknown outcome. `since` is the request's field, or 0. */
dcd_code progress_permit(const progress *p, uint64_t seq, uint64_t since, dcd_error *error);
/* The answer to a repeat of a request whose reply is gone. */
dcd_code progress_explain_loss(progress *p, uint64_t seq, bool is_work, dcd_error *error);

#endif
