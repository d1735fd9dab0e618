/* The keeper's records, in the order of their first FRAME_PUT. */
#ifndef DECODED_DAEMON_KEEPER_STORE_H
#define DECODED_DAEMON_KEEPER_STORE_H

#include "daemon/keeper/link.h"
#include "daemon/tree.h"

typedef struct store {
    struct stored_record *records;
    tree_node *by_key; /* a hash table would stall the engine each time that it grew */
    struct stored_record *uncommitted;
    bool in_transaction;
} store;

/* Takes over a received frame that changes the records. False if memory ran out. */
bool store_apply(store *records, frame *change);
/* Forgets a transaction that a dead engine left open. */
void store_roll_back(store *records);
/* Sends every record and then FRAME_COMMIT. */
bool store_replay(const store *records, int socket);
void store_clear(store *records);

#endif
