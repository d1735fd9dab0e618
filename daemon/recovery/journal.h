/* The engine's side of the keeper's records: all that a later engine needs to take over.
 *
 * A record is a msgpack map with a `kind`, under the id of the object it describes. Each change is
 * written before the reply that tells of it, so whatever a client has been told survives. Values
 * that change with every request live in the ledger, a shared page that is itself a record.
 *
 * An engine must read the records of every earlier version: add fields, and change no meaning. */
#ifndef DECODED_DAEMON_RECOVERY_JOURNAL_H
#define DECODED_DAEMON_RECOVERY_JOURNAL_H

#include "daemon/keeper/link.h"
#include "proto/wire/wire.h"

enum { RECORD_VERSION = 1, LEDGER_KEY = 1, LEDGER_SLOTS = 16384 };

typedef struct ledger {
    uint64_t epoch;
    uint64_t next_id;                   /* ids, and so handles, are never used twice */
    uint64_t drains;                    /* engines that ended on purpose */
    uint64_t loads_started, loads_done; /* of --load */
    struct {
        uint64_t next_seq; /* every request before it has started */
        uint64_t next_step;
    } clients[LEDGER_SLOTS];
} ledger;

typedef struct journal {
    int link;
    ledger *ledger;
    uint64_t created_s; /* the Unix time of the first engine's start */
    bool closed;        /* the daemon is stopping, and no later engine will read it */
    frame_batch later;
} journal;

static inline uint64_t journal_new_id(journal *j) { return j->ledger->next_id++; }

/* These end the engine if the keeper is gone or a record cannot be made: a client must never be
 * told of something that a restart would lose. */
void journal_send(journal *j, frame_kind kind, uint64_t key);
void record_begin(wire_writer *record, const char *kind);
/* Discards `record`. A descriptor is -1 if unused; the keeper gets a copy. */
void journal_put(journal *j, uint64_t key, wire_writer *record, int fd, int second_fd);

/* The same for changes that no reply tells of, and that a crash may lose. They keep their place in
 * the order, and go many at a time, at the latest with the next change of the ordinary kind. */
void journal_put_later(journal *j, uint64_t key, wire_writer *record);
void journal_delete_later(journal *j, uint64_t key);

/* Restores one record, whose id is `stored->key`. It takes the descriptors that it keeps, and
 * leaves -1 there. DCD_BAD_HANDLE means that what the record depends on is gone, so the record goes
 * too. */
typedef dcd_code record_reader(void *context, frame *stored, const wire_value *record,
                               dcd_error *error);

/* For the first engine, and for a later one from the ledger's record. */
dcd_code ledger_create(journal *j, dcd_error *error);
dcd_code ledger_restore(journal *j, const wire_value *record, int fd, dcd_error *error);

#endif
