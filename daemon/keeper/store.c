#include "daemon/keeper/store.h"

#include <stdlib.h>
#include <utlist.h>

typedef struct stored_record {
    tree_node node;
    frame content;
    struct stored_record *prev, *next;
} stored_record;

static void discard(stored_record *record) {
    frame_release(&record->content);
    free(record);
}

static void discard_all(stored_record **list) {
    stored_record *record, *next;
    DL_FOREACH_SAFE (*list, record, next) discard(record);
    *list = NULL;
}

static stored_record *find(const store *records, uint64_t key) {
    tree_node *node = tree_last_up_to(records->by_key, key);
    return node && node->key == key ? (stored_record *)node : NULL;
}

static void commit(store *records, stored_record *change) {
    stored_record *old = find(records, change->content.key);
    if (change->content.kind == FRAME_PUT && !old) {
        change->node.key = change->content.key;
        tree_insert(&records->by_key, &change->node);
        DL_APPEND(records->records, change);
        return;
    }
    if (change->content.kind == FRAME_PUT) {
        char *replaced = old->content.data;
        old->content.data = change->content.data;
        old->content.size = change->content.size;
        change->content.data = replaced;
    } else if (old) {
        tree_remove(&records->by_key, &old->node);
        DL_DELETE(records->records, old);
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
    discard_all(&records->uncommitted);
    records->in_transaction = false;
}

bool store_replay(const store *records, int socket) {
    frame_batch batch = {.socket = socket};
    for (const stored_record *record = records->records; record; record = record->next)
        if (!batch_add(&batch, &record->content)) return false;
    const frame end = bare_frame(FRAME_COMMIT, 0);
    return batch_add(&batch, &end) && batch_flush(&batch);
}

void store_clear(store *records) {
    store_roll_back(records);
    discard_all(&records->records);
    records->by_key = NULL;
}
