/* The heap is all memory that buffers are cut from, and an account is one owner's part of it.
 *
 * Nothing in this folder knows what an owner is. An account reports upward by its callback. */
#ifndef DECODED_DAEMON_MEMORY_HEAP_H
#define DECODED_DAEMON_MEMORY_HEAP_H

#include "daemon/config.h"
#include "daemon/recovery/journal.h"
#include "daemon/slices.h"
#include "kernels/backend.h"

#include <uthash.h>
#include <utlist.h>
#include <uv.h>

/* All but imports are the protocol's kinds of `memory`. The keeper's records hold these numbers. */
typedef enum pool {
    POOL_DEVICE,
    POOL_HOST,
    POOL_WEIGHTS,
    POOL_MAPPABLE_WEIGHTS,
    POOL_IMPORT,
    POOL_TRANSFER, /* has limits of its own, and is left out of the counts of buffers and bytes */
    POOL_COUNT
} pool;

/* An account keeps its slabs on shelves: one for each pool, and four for mappable weights. */
enum { SHELF_COUNT = POOL_COUNT + 4 };

/* Set the first five fields, and leave the rest zero. */
typedef struct heap {
    const config *settings;
    const backend *api;
    const device_info *device;
    uv_loop_t *loop;
    journal *journal;

    struct account *accounts; /* uthash tables, by id */
    struct slab *slabs;
    struct buffer *buffers;
    uint64_t pool_bytes[POOL_COUNT];
    uint64_t published_bytes, buffer_count, slab_count;
    uint64_t slabs_releasing;
} heap;

typedef struct account {
    heap *heap;
    uint64_t id;    /* of the owner's record */
    bool unlimited; /* the limits for one client do not hold for it */
    bool closing;   /* the owner's record is gone */
    bool unmapped;  /* its process is known to map nothing any more */
    /* Called when one of `slabs_releasing` is back. It may close the account. */
    void (*released)(void *context);
    void *context;

    struct slab *slabs[SHELF_COUNT];
    struct buffer *buffers;
    struct mapping *mappings; /* a uthash table */
    uint64_t bytes, transfer_bytes, buffer_count, import_count;
    uint64_t slabs_releasing; /* its own, and others' that it let go of */
    sliced emptying;
    bool is_emptying;
    UT_hash_handle hh;
} account;

void account_open(account *a, heap *h, uint64_t id, void (*released)(void *), void *context);
/* Once it has no buffers and no slabs, and none is being released. */
void account_close(account *a);
/* NULL if there is none, or it is closing. */
account *account_with_id(const heap *h, uint64_t id);

/* `limit` unless the account may have so many more bytes of slabs from the pool. */
dcd_code account_check_room(const account *a, pool from, uint64_t bytes, dcd_error *error);

static inline uint64_t heap_device_bytes(const heap *h) {
    return h->pool_bytes[POOL_DEVICE] + h->pool_bytes[POOL_WEIGHTS] +
           h->pool_bytes[POOL_MAPPABLE_WEIGHTS];
}

static inline bool is_cpu_backend(const backend *api) { return strcmp(api->name, "cpu") == 0; }

#endif
