#include "daemon/keeper/store.h"

#include <stdlib.h>
#include <uthash.h>
#include <utlist.h>

typedef struct stored_record {
    frame content;
    UT_hash_handle hh;
    struct stored_record *prev, *next; /* while uncommitted */
} stored_record;

static void discard(stored_record *record) {
    frame_release(&record->content);
    free(record);
}

static void commit(store *records, stored_record *change) {
    stored_record *old;
    HASH_FIND(hh, records->records, &change->content.key, sizeof change->content.key, old);
    if (change->content.kind == FRAME_PUT && !old) {
        HASH_ADD(hh, records->records, content.key, sizeof change->content.key, change);
        return;
    }
    if (change->content.kind == FRAME_PUT) {
        char *replaced = old->content.data;
        old->content.data = change->content.data;
        old->content.size = change->content.size;
        change->content.data = replaced;
    } else if (old) {
        HASH_DEL(records->records, old);
        discard(old);
    }
    discard(change);
}

bool store_apply(store *records, frame *change) {
    if (change->kind == FRAME_BEGIN || change->kind == FRAME_COMMIT) {
        records->in_transaction = change->kind == FRAME_BEGIN;
        frame_release(change);
    } else {
        stored_record *record = calloc(1, sizeof *record);
        if (!record) {
            frame_release(change);
            return false;
        }
        record->content = *change;
        DL_APPEND(records->uncommitted, record);
    }
    if (records->in_transaction) return true;
    stored_record *record, *next;
    DL_FOREACH_SAFE (records->uncommitted, record, next) commit(records, record);
    records->uncommitted = NULL;
    return true;
}

void store_roll_back(store *records) {
    stored_record *record, *next;
    DL_FOREACH_SAFE (records->uncommitted, record, next) discard(record);
    records->uncommitted = NULL;
    records->in_transaction = false;
}

bool store_replay(const store *records, int socket) {
    frame_batch batch = {.socket = socket};
    for (const stored_record *record = records->records; record; record = record->hh.next)
        if (!batch_add(&batch, &record->content)) return false;
    const frame end = bare_frame(FRAME_COMMIT, 0);
    return batch_add(&batch, &end) && batch_flush(&batch);
}

void store_clear(store *records) {
    store_roll_back(records);
    stored_record *record = records->records;
    HASH_CLEAR(hh, records->records);
    while (record) {
        stored_record *next = record->hh.next;
        discard(record);
        record = next;
    }
}
